"""Write each answer to disk before the caller gets it, so that no acknowledged answer is lost in a crash.

python examples/save_before_reply.py HuggingFaceTB/SmolLM2-135M-Instruct answers.jsonl
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import headrace


def save(journal: TextIO, reply: dict[str, Any]) -> None:
    print(json.dumps(reply), file=journal, flush=True)
    os.fsync(journal.fileno())


def main(model: str, path: str) -> None:
    with (
        Path(path).open("a", encoding="utf-8") as journal,
        ThreadPoolExecutor(max_workers=1) as disk,
        headrace.Engine(model_path=model) as engine,
    ):
        # The hook only starts the write. A slow disk delays this reply, and holds no slot and no KV.
        engine.defer_replies(lambda reply: disk.submit(save, journal, reply))

        for reply in engine.generate(["The capital of France is", "One, two,"], {"max_new_tokens": 8}):
            print("Saved:", json.dumps(reply["text"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
