"""Runs OpenVINO GenAI's pipeline with no server around it. Each line of input is a job, and gets one in reply."""

import itertools
import json
import os
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

_request_ids = itertools.count()


def open_pipeline(gguf: str, properties: dict[str, Any]) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_seqs = 16
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = properties.pop("cache_gib")
    return genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)


def ask(pipeline: Any, question: str) -> str:
    return str(pipeline.generate([question], [genai.GenerationConfig(max_new_tokens=48)])[0].m_generation_ids[0])


def generate(pipeline: Any, prompts: list[list[int]], output: int, clients: int) -> float:
    """Returns the seconds to generate for all prompts, starting a new request whenever one finishes."""
    config = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
    handles: list[Any] = []
    started = time.perf_counter()
    for prompt in prompts:
        while sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles) >= clients:
            pipeline.step()
        handles.append(pipeline.add_request(next(_request_ids), openvino.Tensor(np.array([prompt])), config))
    while pipeline.has_non_finished_requests():
        pipeline.step()
    seconds = time.perf_counter() - started
    if (lengths := {len(handle.read_all()[0].generated_ids) for handle in handles}) != {output}:
        sys.exit(f"asked for {output} tokens, but got {lengths}")
    return seconds


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the library prints its progress
    pipeline = open_pipeline(sys.argv[1], json.loads(sys.argv[2]))
    for line in sys.stdin:
        job = json.loads(line)
        print(json.dumps((ask if "question" in job else generate)(pipeline, **job)), file=answers, flush=True)


if __name__ == "__main__":
    main()
