"""The `headrace` command. Heavy imports wait until a command needs them, so help and mistakes answer at once."""

import os
import sys
from typing import Final

import headrace
from headrace.cli.arguments import read_options
from headrace.cli.help import serve_help
from headrace.core.errors import HeadraceError, LaunchError
from headrace.core.flags import parse_server_args
from headrace.core.logs import set_log_level, start_logging

USAGE: Final = """\
usage: headrace serve --model-path ID_OR_FOLDER [flags]
       headrace bench URL... [flags]
       headrace serve --help
       headrace bench --help
       headrace --version"""

_INTERRUPTED: Final = 130

# Libraries read these as they load. Their thread pools would only compete with the kernels' own.
_SINGLE_THREADED_LIBRARIES: Final = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def main(argv: list[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except HeadraceError as error:
        print("headrace:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(argv: list[str]) -> None:
    match argv:
        case [] | ["-h" | "--help", *_]:
            print(USAGE)
        case ["--version", *_]:
            print("headrace", headrace.__version__)
        case ["serve", *words] if "-h" in words or "--help" in words:
            print(serve_help())
        case ["serve", *words]:
            _serve(words)
        case ["bench", *words]:
            from headrace.cli.bench import bench

            bench(words)
        case [command, *_]:
            raise LaunchError(f"{command!r} is not a command. Try `headrace --help`.")


def _serve(words: list[str]) -> None:
    options = read_options(words)
    start_logging(options.get("log_format"))
    args = parse_server_args(options)
    set_log_level(args.log_level)
    for name, value in _SINGLE_THREADED_LIBRARIES.items():
        os.environ.setdefault(name, value)

    if args.node_rank:
        from headrace.ranks.follower import serve_node

        serve_node(args)

    from headrace.api.server import serve

    serve(args)
