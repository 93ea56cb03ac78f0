"""Keeps the latest finished requests in memory and, if enabled, writes each request to the log and as a trace."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from itertools import islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.messages import AbortReq, FinishInfo
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.telemetry.overview import FinishedRequest
from headrace.service.telemetry.request_log import RequestLog
from headrace.service.telemetry.summaries import finished_summary

if TYPE_CHECKING:
    from headrace.service.telemetry.spans import SpanWriter

logger = logging.getLogger(__name__)

MAX_RECENT: Final = 1000
_MAX_UNWRITTEN: Final = 1 << 16
_CLOSE_SECONDS: Final = 1.0


class RequestRecorder:
    """Keeps the summaries of the latest finished requests, and feeds the request log and the traces.

    Logs and traces are written on a thread, so neither a full pipe nor a dead collector stalls a request. If that
    thread falls too far behind, records are dropped and counted.
    """

    def __init__(self, args: ModelArgs) -> None:
        self._recent: deque[tuple[FinishedRequest, tuple[str, ...]]] = deque(maxlen=MAX_RECENT)
        self._spans = _spans(args) if args.server.enable_trace else None
        self._log = RequestLog(args.server) if args.server.log_requests else None
        self._unwritten: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="headrace-recorder", daemon=True)
        if self._spans or self._log:
            self._writer.start()

    def received(self, generation: Generation, sample: Sample) -> None:
        if self._log:
            self._post(partial(self._log.received, generation, sample))

    def ended(self, generation: Generation, sample: Sample, finish_info: FinishInfo) -> None:
        summary = finished_summary(generation, sample, finish_info)
        self._recent.appendleft((summary, sample.parents))
        if summary.status == HTTPStatus.INTERNAL_SERVER_ERROR:  # the engine logs the traceback, but without the rid
            logger.error("request.failed", extra={"fields": {"rid": summary.rid, "error": summary.message}})
        if self._spans or self._log:
            self._post(partial(self._write_finished, generation, sample, summary))

    def recent(self, rid: str | None, limit: int) -> list[FinishedRequest]:
        # Nothing is aborted here. The `AbortReq` serves only as a filter that matches `rid` and its children.
        id_filter = AbortReq(rid or "", abort_all=rid is None)
        return list(
            islice((summary for summary, parents in self._recent if id_filter.matches(summary.rid, parents)), limit)
        )

    def close(self) -> None:
        """Flushes pending records. Those that are not written within `_CLOSE_SECONDS` are lost."""
        if self._writer.is_alive():
            self._unwritten.put(None)
            self._writer.join(_CLOSE_SECONDS)

    def _post(self, job: Callable[[], None]) -> None:
        if self._unwritten.qsize() < _MAX_UNWRITTEN:
            self._unwritten.put(job)
        else:
            self._dropped += 1

    def _write(self) -> None:
        reported = 0
        while job := self._unwritten.get():
            try:
                job()
            except Exception:
                logger.exception("A request could not be logged or traced")
            if self._dropped > reported and self._unwritten.empty():
                lost, reported = self._dropped - reported, self._dropped
                logger.warning("The request log or the traces fell behind, and lost %d events", lost)
        if self._log:
            self._log.close()
        if self._spans:
            self._spans.close()

    def _write_finished(self, generation: Generation, sample: Sample, summary: FinishedRequest) -> None:
        trace_id = self._spans.write(summary, generation.trace_headers) if self._spans else None
        if self._log:
            self._log.finished(generation, sample, summary, trace_id)


def _spans(args: ModelArgs) -> "SpanWriter":
    try:
        from headrace.service.telemetry.spans import SpanWriter
    except ImportError as error:
        advice = "Install Headrace with its `otel` extra: in a checkout, pip install '.[otel]'."
        raise LaunchError(f"--enable-trace needs OpenTelemetry, and {error.name} is missing. {advice}") from None
    return SpanWriter(args)
