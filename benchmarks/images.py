"""Compares SmolVLM's latency in Headrace and in transformers on synthetic images, and counts identical answers."""

import argparse
import base64
import io
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Final

import torch
import transformers
from msgspec import Struct, json
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from benchmarks.compare import machine, model_folder
from benchmarks.server import headrace
from headrace.clients.bench.client import Client
from headrace.clients.bench.endpoint import BlockingClient
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import random_tokens
from headrace.clients.remote import TIMEOUT_SECONDS

TOKENS: Final = 48
Chat = list[dict[str, Any]]


class TimedAnswer(Struct, frozen=True):
    text: str
    first_token_seconds: float
    seconds: float


def synthetic_images() -> dict[str, bytes]:
    """Returns JPEG files, keyed by the question to ask about each."""
    disc, sign, chart = (Image.new("RGB", (640, 320), "white") for _ in range(3))
    ImageDraw.Draw(disc).ellipse((200, 40, 440, 280), fill="red")
    ImageDraw.Draw(sign).text((320, 160), "MILL LANE", fill="black", font_size=96, anchor="mm")
    for index, colour in enumerate(("green", "blue", "orange")):
        ImageDraw.Draw(chart).rectangle((90 + 170 * index, 220 - 90 * index, 210 + 170 * index, 300), fill=colour)
    questions = ("What shape and colour is this?", "What does the sign say?", "Describe this image.")
    files = [io.BytesIO() for _ in questions]
    for image, file in zip((disc, sign, chart), files, strict=True):
        image.save(file, "JPEG", quality=90)
    return {question: file.getvalue() for question, file in zip(questions, files, strict=True)}


def chat_about(file: bytes, question: str) -> Chat:
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + base64.b64encode(file).decode()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


class TransformersBaseline:
    def __init__(self, folder: Path, size: dict[str, Any], dtype: str) -> None:
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        settings, _ = transformers.Idefics3Processor.get_processor_dict(folder)
        self._processor: Any = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(folder, **size),
            transformers.AutoTokenizer.from_pretrained(folder),
            settings["image_seq_len"],
            settings["chat_template"],
        )

    def ask(self, file: bytes, question: str) -> TimedAnswer:
        started, timestamps = time.perf_counter(), []

        def record_time(_: Any, scores: Any) -> Any:
            timestamps.append(time.perf_counter())
            return scores

        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        ids = self._model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, logits_processor=[record_time])
        answer = self._processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return TimedAnswer(answer, timestamps[0] - started, time.perf_counter() - started)


def stream(url: str, route: str, body: dict[str, Any], on_choice: Callable[[dict[str, Any]], bool]) -> None:
    """Streams a request, and passes each choice to `on_choice` until that returns False."""
    with BlockingClient(url, None, TIMEOUT_SECONDS).open(route, body | {"temperature": 0, "stream": True}) as response:
        for line in response:
            if line.startswith(b"data: {") and not on_choice(json.decode(line[6:])["choices"][0]):
                return


def ask_ours(url: str, file: bytes, question: str, salt: str) -> TimedAnswer:
    """Asks Headrace about an image. A new `salt` keeps the image out of every cache."""
    started, timestamps, texts = time.perf_counter(), [], []

    def note(choice: dict[str, Any]) -> bool:
        timestamps.append(time.perf_counter())
        texts.append(choice["delta"].get("content") or "")
        return True

    body = {"messages": chat_about(file, question), "max_tokens": TOKENS, "cache_salt": salt}
    stream(url, "/v1/chat/completions", body, note)
    return TimedAnswer("".join(texts), timestamps[0] - started, time.perf_counter() - started)


def longest_stall(url: str, disturb: Callable[[], object]) -> float:
    """Returns the longest inter-token latency of another stream while `disturb` runs."""
    timestamps: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        jobs: list[Future[object]] = []

        def note(_: dict[str, Any]) -> bool:
            timestamps.append(time.perf_counter())
            if not jobs:
                jobs.append(pool.submit(disturb))
            return not jobs[0].done()

        body = {"prompt": "Count: 1, 2,", "max_tokens": 4096, "ignore_eos": True, "skip_special_tokens": False}
        stream(url, "/v1/completions", body, note)
        jobs[0].result()
    return max(after - before for before, after in pairwise(timestamps))


def row(name: str, answers: list[TimedAnswer]) -> str:
    first, whole = median(each.first_token_seconds for each in answers), median(each.seconds for each in answers)
    return f"| {name} | {first:.2f} | {whole:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, default=1024, help="1024 makes three tiles of these images")
    parser.add_argument("--dtype", default="float32", help="of transformers")
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    folder, files, size = (
        model_folder(arguments.model),
        synthetic_images(),
        {"size": {"longest_edge": arguments.longest_edge}},
    )
    peer, threads = TransformersBaseline(folder, size, arguments.dtype), torch.get_num_threads()
    theirs, ours, again = list[TimedAnswer](), list[TimedAnswer](), list[TimedAnswer]()
    with headrace(folder, "--threads", threads, "--mm-process-config", json.encode({"image": size}).decode()) as server:
        url, (question, file) = server.url, next(iter(files.items()))
        peer.ask(file, question)  # warms it up, as this does for the server:
        by_image = longest_stall(url, lambda: ask_ours(url, file, question, "stall"))
        by_text = longest_stall(url, lambda: Client(url).generate(random_tokens(1024), 1))
        for salt in map(str, range(arguments.rounds)):
            for question, file in files.items():
                theirs.append(peer.ask(file, question))
                ours.append(ask_ours(url, file, question, salt))
                again.append(ask_ours(url, file, f"Look again. {question}", salt))
                print(f"{question}\n  transformers: {theirs[-1]}\n  Headrace:     {ours[-1]}", flush=True)
    print(
        f"\n{machine(threads)}\n\n| Median of {len(ours)}, in seconds | First token | Whole answer |\n|---|---:|---:|"
    )
    print(row("transformers", theirs), row("Headrace", ours), row("Headrace, a second question", again), sep="\n")
    same = sum(one.text == other.text for one, other in zip(ours, theirs, strict=True))
    print(f"\n{same} of {len(ours)} answers are the same.")
    print(f"A stream waits at most {by_image:.2f} s beside an image, and {by_text:.2f} s beside a 1,024-token prompt.")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
