"""OpenTelemetry traces: a span for each request, with a child span for each entry of its timeline."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Final

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headrace import __version__
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.service.telemetry.overview import FinishedRequest

_EXPORTERS: Final[Mapping[str, Callable[[str | None], SpanExporter]]] = {
    "grpc": GrpcExporter,
    "http/protobuf": HttpExporter,
}
_MAX_UNSENT_SPANS: Final = 1 << 15  # one large batch would overflow the library's default


class SpanWriter:
    """Creates all of a request's spans when it finishes, from its timeline.

    The library exports them on its own thread.
    """

    def __init__(self, args: ModelArgs) -> None:
        # This logger would otherwise warn about every malformed `tracestate` header, and quote it.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        ours = Resource.create({"service.name": "headrace", "service.version": __version__})
        # Use a private provider, because the global one belongs to the program that embeds an `Engine`.
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        exporter = _exporter(args.server.otlp_traces_endpoint)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=_MAX_UNSENT_SPANS))
        self._tracer = self._provider.get_tracer("headrace", __version__)
        self._propagator = TraceContextTextMapPropagator()
        self._model = args.served_model_name or args.model_path

    def write(self, summary: FinishedRequest, headers: Mapping[str, str]) -> str:
        """Records the request's spans, and returns their trace id."""
        end = int(summary.ended_at * 1e9)
        start = end - _nanoseconds(summary.age)
        caller = self._propagator.extract(headers, Context())
        request = self._tracer.start_span(
            "request", caller, SpanKind.SERVER, self._attributes(summary), start_time=start
        )
        if summary.status is not None:
            request.set_status(StatusCode.ERROR, summary.message)
        parent = set_span_in_context(request, Context())
        for entry in summary.path:
            entered = start + _nanoseconds(entry.after)
            attributes = {"headrace.visits": entry.times} if entry.times > 1 else None
            span = self._tracer.start_span(entry.list, parent, attributes=attributes, start_time=entered)
            span.end(entered + _nanoseconds(entry.seconds))
        request.end(end)
        return format_trace_id(request.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()

    def _attributes(self, summary: FinishedRequest) -> dict[str, str | int | float | list[str]]:
        attributes: dict[str, str | int | float | list[str] | None] = {
            "gen_ai.request.model": self._model,
            "gen_ai.response.id": summary.rid,
            "gen_ai.response.finish_reasons": [summary.finish_reason],
            "gen_ai.usage.input_tokens": summary.prompt_tokens,
            "gen_ai.usage.output_tokens": summary.output_tokens,
            "error.type": None if summary.status is None else str(summary.status),
            "headrace.cached_tokens": summary.cached_tokens,
            "headrace.recomputed_tokens": summary.recomputed_tokens or None,
            "headrace.retractions": summary.retractions,
            "headrace.first_token_seconds": summary.first_token_seconds,
            "headrace.priority": summary.priority,
            "headrace.dp_rank": summary.dp_rank,
        }
        return {name: value for name, value in attributes.items() if value is not None}


def _exporter(endpoint: str | None) -> SpanExporter:
    """As in SGLang, a bare HOST:PORT is gRPC without TLS. With no endpoint, the OTEL_* variables supply it."""
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general or "grpc"
    url = f"http://{endpoint}" if endpoint and "://" not in endpoint else endpoint
    if protocol not in _EXPORTERS:
        raise LaunchError(f"The OTLP protocol cannot be {protocol!r}. Choose from {', '.join(_EXPORTERS)}.")
    try:
        return _EXPORTERS[protocol](url)
    except ValueError as error:
        raise LaunchError(f"The OTLP exporter cannot use --otlp-traces-endpoint or its variables: {error}.") from None


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
