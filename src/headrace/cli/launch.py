"""The setup that every command does before it loads a model: logging, flags and thread pools."""

import os
from typing import Any, Final

from headrace.config.flags import parse_server_args
from headrace.config.logging_setup import set_log_level, start_logging
from headrace.config.server_args import ServerArgs

# Libraries read these as they load. Their thread pools would only compete with the kernels' own.
_SINGLE_THREADED_LIBRARIES: Final = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def prepare_launch(options: dict[str, Any]) -> ServerArgs:
    start_logging(options.get("log_format"))
    args = parse_server_args(options)
    set_log_level(args.log_level)
    for name, value in _SINGLE_THREADED_LIBRARIES.items():
        os.environ.setdefault(name, value)
    return args
