"""The `headrace inspect` command: says whether a model will run, and what it needs."""

from typing import Final

from headrace.cli.arguments import read_options
from headrace.cli.launch import prepare_launch
from headrace.cli.parser import Parser

_DESCRIPTION: Final = """\
Says whether a model will run, how much memory it needs at each precision, what context fits this machine, and which
chat format it has. It downloads no weights. The exit status is 0 if the model is supported, whether or not it fits.
"""


def inspect(argv: list[str]) -> None:
    parser = Parser(
        "headrace inspect",
        usage="%(prog)s MODEL [flags]",
        description=_DESCRIPTION,
        epilog="A model is a Hugging Face id, a folder or a GGUF file, and takes the flags of `headrace serve`.",
        allow_abbrev=False,
    )
    options = {"log_level": "error"} | read_options(parser.parse_known_args(argv)[1])
    if "model_path" not in options:
        parser.error("Name a model first")
    args = prepare_launch(options)

    from headrace.cli.inspect_report import report

    print(report(args))
