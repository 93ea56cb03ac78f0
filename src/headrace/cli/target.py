"""Parses the target of `chat` and `batch`: a model to load in this process, or a server's URL."""

import argparse
import os
import re
from typing import Final, NamedTuple

from headrace.cli.arguments import read_options
from headrace.cli.launch import prepare_launch
from headrace.cli.parser import Parser, in_range
from headrace.clients.remote import TIMEOUT_SECONDS, Remote
from headrace.config.model_args import ModelArgs

KEY_VARIABLE: Final = "HEADRACE_API_KEY"


class CommandLine(NamedTuple):
    parsed: argparse.Namespace
    target: Remote | ModelArgs


class TargetParser(Parser):
    """A parser whose unrecognized arguments are either a server's URL or the command line of `serve`."""

    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(
            f"headrace {command}",
            usage=f"%(prog)s MODEL_OR_URL {usage}",
            description=description,
            epilog="A model is a Hugging Face id, a folder or a GGUF file, and takes the flags of `headrace serve`.",
            allow_abbrev=False,
        )
        self.with_url = self.add_argument_group("with a server's URL")
        self.with_url.add_argument("--api-key", metavar="KEY", help=f"the server's key (${KEY_VARIABLE})")
        timeout_help = "seconds without data before a request fails (%(default)g)"
        seconds = in_range(float, 0.01, 86_400)
        self.with_url.add_argument("--timeout", type=seconds, metavar="X", default=TIMEOUT_SECONDS, help=timeout_help)

    def read(self, argv: list[str]) -> CommandLine:
        parsed, rest = self.parse_known_args(argv)
        if rest and "://" in rest[0]:
            if len(rest) > 1:
                self.error(f"{rest[1].partition('=')[0]!r} has no meaning with a server's URL")
            return CommandLine(parsed, Remote(rest[0], parsed.api_key or os.environ.get(KEY_VARIABLE), parsed.timeout))
        # A bare HOST:PORT would otherwise be taken for a model's name.
        if rest and re.fullmatch(r"[\w.-]+:\d{2,5}(/v1)?/?", rest[0]):
            self.error(f"A server's URL begins with its scheme, as in http://{rest[0]}")
        options = {"log_level": "warning"} | read_options(rest)
        if model := vars(parsed).pop("model", None):  # `serve` takes --model as an alias of --model-path
            options["model_path"] = model
        if "model_path" not in options:
            self.error("Name a model or a server's URL first")
        args = prepare_launch(options)
        if args.node_rank or args.disaggregation_mode != "null":
            self.error("Only `headrace serve` can be one part of a server. Start it, and name its URL here")
        return CommandLine(parsed, args)
