"""What every command that loads a model does first."""

import os
from typing import Any, Final

from headrace.core.config import ServerArgs
from headrace.core.flags import parse_server_args
from headrace.core.logs import set_log_level, start_logging

# Libraries read these as they load. Their thread pools would only compete with the kernels' own.
_SINGLE_THREADED_LIBRARIES: Final = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def prepare_launch(options: dict[str, Any]) -> ServerArgs:
    start_logging(options.get("log_format"))
    args = parse_server_args(options)
    set_log_level(args.log_level)
    for name, value in _SINGLE_THREADED_LIBRARIES.items():
        os.environ.setdefault(name, value)
    return args
