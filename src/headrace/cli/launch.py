"""The setup that every command does before it loads a model: logging, flags and thread pools."""

import os
from typing import Any, Final

from headrace.config.flags import parse_launch_args
from headrace.config.logging_setup import set_log_level, start_logging
from headrace.config.model_args import ModelArgs

# These libraries read the variables when they are imported. Their own thread pools would compete with the kernels'
# threads, so they are turned off.
_SINGLE_THREADED_LIBRARIES: Final = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def prepare_launch(options: dict[str, Any]) -> ModelArgs:
    start_logging(options.get("log_format"))
    args = parse_launch_args(options)
    set_log_level(args.server.log_level)
    for name, value in _SINGLE_THREADED_LIBRARIES.items():
        os.environ.setdefault(name, value)
    return args
