"""The entry point of the `headrace` command.

Slow imports are put off until a subcommand needs them, so that `--help` and usage errors appear at once.
"""

import os
import sys
from typing import Final

import headrace
from headrace.cli.arguments import read_options
from headrace.cli.help import serve_help
from headrace.cli.launch import prepare_launch
from headrace.core.errors import HeadraceError, LaunchError

USAGE: Final = """\
usage: headrace serve --model-path ID_OR_FOLDER [flags]     serve a model over HTTP or gRPC
       headrace inspect MODEL [flags]                       say whether a model will run, and what it needs
       headrace chat MODEL_OR_URL [flags]                   chat in the terminal
       headrace batch MODEL_OR_URL -i FILE -o FILE [flags]  answer a JSONL file of requests
       headrace bench URL... [flags]                        measure servers
       headrace COMMAND --help
       headrace --version"""

_INTERRUPTED: Final = 130
_BROKEN_PIPE: Final = 141


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except HeadraceError as error:
        print("headrace:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    # The reader of stdout has gone, as `| head` does. Stdout is pointed at /dev/null, because Python would otherwise
    # raise the same error again when it flushes stdout at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def _run(argv: list[str]) -> int:
    match argv:
        case [] | ["-h" | "--help", *_]:
            print(USAGE)
        case ["--version", *_]:
            print("headrace", headrace.__version__)
        case ["serve", *arguments] if "-h" in arguments or "--help" in arguments:
            print(serve_help())
        case ["serve", *arguments]:
            _serve(arguments)
        case ["inspect", *arguments]:
            from headrace.cli.inspect import inspect

            inspect(arguments)
        case ["chat", *arguments]:
            from headrace.cli.chat import chat

            return chat(arguments)
        case ["batch", *arguments]:
            from headrace.cli.batch import batch

            return batch(arguments)
        case ["bench", *arguments]:
            from headrace.cli.bench import bench

            bench(arguments)
        case [command, *_]:
            raise LaunchError(f"{command!r} is not a command. Try `headrace --help`.")
    return 0


def _serve(arguments: list[str]) -> None:
    args = prepare_launch(read_options(arguments))
    if args.node_rank:
        from headrace.runner.distributed.follower import serve_node

        serve_node(args)

    from headrace.api.server import serve

    serve(args)
