"""The `headrace batch` command: answers a JSONL file of requests."""

import argparse
from pathlib import Path
from typing import Final

from headrace.cli.parser import in_range
from headrace.cli.target import TargetParser

_DESCRIPTION: Final = """\
Answers a JSONL file in OpenAI's batch format, with a model that it loads or with a running server. Run it again to go
on where it stopped. The exit status is 0 if every line succeeded, 2 if some got errors, and 1 if some have no result.
"""
_SOME_ERRORS: Final = 2


def batch(argv: list[str]) -> int:
    parser = TargetParser("batch", "-i FILE -o FILE [flags]", _DESCRIPTION)
    add = parser.add_argument
    add("-i", "--input", type=_input_path, required=True, metavar="FILE", help="one request on each line; - for a pipe")
    add("-o", "--output", type=_output_path, required=True, metavar="FILE", help="results are appended to it")
    add(
        "--concurrency",
        type=in_range(int, 1, 4096),
        metavar="N",
        help="maximum requests in flight (twice the server's batch size)",
    )
    patience_help = "seconds to keep retrying while no request succeeds (%(default)g)"
    add("--patience", type=in_range(float, 0, 10**9), metavar="X", default=120, help=patience_help)
    add("--mix-models", action="store_true", help="resume an output that another model began")
    parsed, target = parser.read(argv)

    from headrace.clients.batch.job import run_batch

    counts = run_batch(target, parsed.input, parsed.output, parsed.concurrency, parsed.patience, parsed.mix_models)
    return _SOME_ERRORS if counts.failed else 0


def _input_path(name: str) -> Path:
    return Path("/dev/stdin" if name == "-" else name)


def _output_path(name: str) -> Path:
    if name == "-":
        raise argparse.ArgumentTypeError("must be a plain file, from which a later run can go on")
    return Path(name)
