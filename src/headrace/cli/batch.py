"""`headrace batch`."""

import argparse
from pathlib import Path
from typing import Final

from headrace.cli.parser import within
from headrace.cli.target import TargetParser

_DESCRIPTION: Final = """\
Answers a JSONL file in OpenAI's batch format, with a model that it loads or with a running server. Run it again to go
on where it stopped. The exit status is 0 if every line succeeded, 2 if some got errors, and 1 if some have no result.
"""
_SOME_ERRORS: Final = 2


def batch(words: list[str]) -> int:
    parser = TargetParser("batch", "-i FILE -o FILE [flags]", _DESCRIPTION)
    add = parser.add_argument
    add("-i", "--input", type=_input, required=True, metavar="FILE", help="one request on each line; - for a pipe")
    add("-o", "--output", type=_output, required=True, metavar="FILE", help="the results are added to it")
    add("--concurrency", type=within(int, 1, 4096), metavar="N", help="most in flight (twice what the engine runs)")
    patience = "seconds to go on retrying while nothing is answered (%(default)g)"
    add("--patience", type=within(float, 0, 10**9), metavar="X", default=120, help=patience)
    add("--mix-models", action="store_true", help="go on with an output that another model has begun")
    own, target = parser.read(words)

    from headrace.clients.batch.job import run_batch

    tally = run_batch(target, own.input, own.output, own.concurrency, own.patience, own.mix_models)
    return _SOME_ERRORS if tally.failed else 0


def _input(name: str) -> Path:
    return Path("/dev/stdin" if name == "-" else name)


def _output(name: str) -> Path:
    if name == "-":
        raise argparse.ArgumentTypeError("must be a plain file, from which a later run can go on")
    return Path(name)
