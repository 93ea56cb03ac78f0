"""The part of a command line that names a model to load, or a server."""

import argparse
import os
import re
from typing import Final, NamedTuple

from headrace.cli.arguments import read_options
from headrace.cli.launch import prepare_launch
from headrace.cli.parser import Parser, within
from headrace.clients.remote import TIMEOUT_SECONDS, Remote
from headrace.config.server_args import ServerArgs

KEY_VARIABLE: Final = "HEADRACE_API_KEY"


class CommandLine(NamedTuple):
    own: argparse.Namespace
    target: Remote | ServerArgs


class TargetParser(Parser):
    """The words that it does not know are a server's URL, or else `serve`'s command line."""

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
        silence = "seconds of silence that fail a request (%(default)g)"
        seconds = within(float, 0.01, 86_400)
        self.with_url.add_argument("--timeout", type=seconds, metavar="X", default=TIMEOUT_SECONDS, help=silence)

    def read(self, words: list[str]) -> CommandLine:
        own, rest = self.parse_known_args(words)
        if rest and "://" in rest[0]:
            if len(rest) > 1:
                self.error(f"{rest[1].partition('=')[0]!r} has no meaning with a server's URL")
            return CommandLine(own, Remote(rest[0], own.api_key or os.environ.get(KEY_VARIABLE), own.timeout))
        if rest and re.fullmatch(r"[\w.-]+:\d{2,5}(/v1)?/?", rest[0]):
            self.error(f"A server's URL begins with its scheme, as in http://{rest[0]}")
        options = {"log_level": "warning"} | read_options(rest)
        if model := vars(own).pop("model", None):  # to `serve`, another name for --model-path
            options["model_path"] = model
        if "model_path" not in options:
            self.error("Name a model or a server's URL first")
        args = prepare_launch(options)
        if args.node_rank or args.disaggregation_mode != "null":
            self.error("Only `headrace serve` can be one part of a server. Start it, and name its URL here")
        return CommandLine(own, args)
