"""Time per token with 16 JSON requests at once, against the same requests unconstrained."""

import json
import queue
import statistics
import sys
import time
from itertools import count, pairwise

from headrace.config.flags import parse_launch_args
from headrace.core.constraint import Grammar
from headrace.core.messages import EngineUpdate, GenerateReq, ReachedLength, SubmitReq
from headrace.core.sampling import Sampler, StopRule
from headrace.engine.launch import launch_engine
from headrace.text.tokenizer import load_tokenizer

REQUESTS = 16
TOKENS = 48
ROUNDS = 9

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "farmer"]},
        "motto": {"type": "string", "maxLength": 60},
    },
    "required": ["name", "age", "role", "motto"],
    "additionalProperties": False,
}
# Too long to finish, so that both runs keep a full batch.
PEOPLE = Grammar("json_schema", json.dumps({"type": "array", "items": PERSON, "minItems": TOKENS}))


class Bench:
    def __init__(self, model: str) -> None:
        self._updates: queue.SimpleQueue[tuple[float, EngineUpdate]] = queue.SimpleQueue()
        args = parse_launch_args({"model_path": model})
        self.engine = launch_engine(args, lambda update: self._updates.put((time.perf_counter(), update)))
        tokenizer = load_tokenizer(self.engine.info.tokenizer_folder)
        self._prompts = [tokenizer.encode(f"The people of village {number}, as JSON:\n") for number in range(REQUESTS)]
        self._serials = count()

    def step_seconds(self, grammar: Grammar | None) -> float:
        """Runs one round, and returns one request's mean inter-token latency."""
        specs = [self._request(prompt, grammar) for prompt in self._prompts]
        self.engine.send(SubmitReq(specs))
        arrivals, running = [], len(specs)
        while running:
            now, update = self._updates.get()
            for output in update.outputs:
                if output.serial == specs[-1].serial:
                    arrivals.append(now)
                if output.finish_info:
                    assert isinstance(output.finish_info.reason, ReachedLength), output.finish_info
                    running -= 1
        return statistics.mean(later - earlier for earlier, later in pairwise(arrivals))

    def _request(self, prompt: list[int], grammar: Grammar | None) -> GenerateReq:
        serial = next(self._serials)
        return GenerateReq(
            serial, f"r{serial}", prompt, Sampler(), StopRule(TOKENS), stream_interval=1, grammar=grammar
        )


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    bench = Bench(model)
    bench.step_seconds(PEOPLE)  # compiles the schema and caches the prompts
    rounds = [(bench.step_seconds(None), bench.step_seconds(PEOPLE)) for _ in range(ROUNDS)]
    bench.engine.close()
    for plain, constrained in rounds:
        print(f"unconstrained {plain * 1e3:.1f} ms, JSON {constrained * 1e3:.1f} ms")
    print(f"median ratio {statistics.median(constrained / plain for plain, constrained in rounds):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
