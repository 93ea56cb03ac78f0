"""`--log-requests`: one record when a request goes to the engine, and one when it ends."""

import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec.structs import asdict

from headrace.config.flags import HIDDEN
from headrace.config.logging_setup import formatter
from headrace.config.server_args import ServerArgs
from headrace.core.messages import Aborted, GenerateReq
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.telemetry.overview import FinishedRequest

logger = logging.getLogger(__name__)

# The values of `--log-requests-level`. Each level also logs everything that the lower levels do.
_PARAMETERS: Final = 1
_SOME_TEXT: Final = 2
_ALL_TEXT: Final = 3

_KEPT_AT_EACH_END: Final = 1024  # characters


class RequestLog:
    """Writes the records of `--log-requests`. Its level decides whether they include parameters and text."""

    def __init__(self, args: ServerArgs) -> None:
        self._level = args.log_requests_level
        self._api_keys = [key for key in (args.api_key, args.admin_api_key) if key]
        # This logger is outside the logger tree, so that it has its own level and each `Engine` has its own targets.
        self._logger = logging.Logger("headrace.requests", logging.INFO)
        for handler in filter(None, map(_open, dict.fromkeys(args.log_requests_target))):
            handler.setFormatter(formatter(args.log_format))
            self._logger.addHandler(handler)
        if not self._logger.handlers:
            self._logger.parent = logging.getLogger("headrace")

    def received(self, generation: Generation, sample: Sample) -> None:
        request = sample.request
        assert request is not None
        fields = _names(sample) | {"prompt_tokens": len(request.prompt), "stream": generation.stream}
        if self._level >= _PARAMETERS:
            fields["sampling_params"] = _parameters(request)
        if self._level >= _SOME_TEXT:
            fields["prompt"] = self._text(generation, request.prompt)
        self._write("request.received", fields)

    def finished(self, generation: Generation, sample: Sample, summary: FinishedRequest, trace_id: str | None) -> None:
        fields = _names(sample) | msgspec.to_builtins(summary) | {"trace_id": trace_id}
        fields["error"] = fields.pop("message")
        if self._level >= _SOME_TEXT:
            fields["output"] = self._text(generation, sample.output_ids)
            if sample.finish_info and isinstance(sample.finish_info.reason, Aborted):
                fields["error"] = self._without_keys(sample.finish_info.reason.message)
        self._write("request.finished", fields)

    def close(self) -> None:
        for handler in self._logger.handlers:
            handler.close()

    def _write(self, event: str, fields: dict[str, Any]) -> None:
        self._logger.info(event, extra={"fields": fields})

    def _text(self, generation: Generation, ids: list[int]) -> str:
        """Returns the text with its special tokens, without API keys, and shortened unless the level is the highest."""
        whole = generation.tokenizer.decode(ids, skip_special_tokens=False) if generation.has_text else str(ids)
        text = self._without_keys(whole)
        if self._level >= _ALL_TEXT or len(text) <= 2 * _KEPT_AT_EACH_END:
            return text
        return f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}"

    def _without_keys(self, text: str) -> str:
        """Hides the server's API keys. An agent that reads its own settings can put its key in a prompt."""
        for key in sorted(self._api_keys, key=len, reverse=True):
            text = text.replace(key, HIDDEN)
        return text


def _names(sample: Sample) -> dict[str, Any]:
    """Returns the sample's ids. Parents that start with NUL are internal, and are left out."""
    return {"rid": sample.rid, "parents": [name for name in sample.parents if not name.startswith("\0")] or None}


def _parameters(request: GenerateReq) -> dict[str, Any]:
    """Returns only the numeric parameters, because stop strings and grammars are the client's text."""
    sampler = {name: value for name, value in asdict(request.sampler).items() if isinstance(value, int | float)}
    if ban := request.sampler.ngram_ban:
        sampler |= {"ngram_size": ban.size, "window_size": ban.window}
    return sampler | {"max_new_tokens": request.stop.max_new_tokens, "min_new_tokens": request.stop.min_new_tokens}


def _open(target: str) -> logging.Handler | None:
    if target.lower() == "stdout":
        return logging.StreamHandler(sys.stdout)
    try:
        Path(target).mkdir(parents=True, exist_ok=True)
        return logging.FileHandler(Path(target, f"{socket.gethostname()}_{os.getpid()}.log"), encoding="utf-8")
    except (OSError, ValueError) as error:
        logger.warning("Ignoring --log-requests-target %r: %s", target, error)
        return None
