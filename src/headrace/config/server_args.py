"""The settings of the server, which hold for every model that it serves."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.config.field_types import Port, Positive, Seconds, flag


class ServerArgs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, flag("Server", "address to listen on")] = "127.0.0.1"
    port: Annotated[Port, flag("Server", "port to listen on")] = 30000
    api_key: Annotated[str | None, flag("Server", "bearer key for inference routes", secret=True)] = None
    admin_api_key: Annotated[str | None, flag("Server", "bearer key for admin routes", secret=True)] = None
    allowed_origins: Annotated[
        tuple[str, ...], flag("Server", "origins of web pages that may call a server with no key (none)")
    ] = ()
    watchdog_timeout: Annotated[Seconds, flag("Server", "seconds that one step may take before /health fails")] = 300
    rerank_format: Annotated[
        Literal["sglang", "cohere"], flag("Server", "the reply of /v1/rerank to a request that fits both APIs")
    ] = "sglang"

    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"], flag("Logs and traces", "least severe level to log")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        flag("Logs and traces", "log format; json writes one object per line", "log_requests_format"),
    ] = "text"
    log_requests: Annotated[bool, flag("Logs and traces", "log when each request arrives and finishes")] = False
    log_requests_level: Annotated[
        Annotated[int, Meta(ge=0, le=3)],
        flag("Logs and traces", "request log detail: 0 token counts, 1 parameters, 2 some text, 3 all text"),
    ] = 1
    log_requests_target: Annotated[
        tuple[str, ...], flag("Logs and traces", "where request logs go: stdout or folders (the server's log)")
    ] = ()
    enable_trace: Annotated[bool, flag("Logs and traces", "send OpenTelemetry traces; needs the otel extra")] = False
    otlp_traces_endpoint: Annotated[
        str | None, flag("Logs and traces", "the trace collector, as HOST:PORT or a URL (localhost:4317)")
    ] = None

    grpc_mode: Annotated[bool, flag("gRPC", "serve gRPC on --port instead of HTTP")] = False
    grpc_port: Annotated[Port | None, flag("gRPC", "serve gRPC on this port as well as HTTP")] = None
    grpc_http_sidecar_port: Annotated[
        Port | None,
        flag("gRPC", "HTTP port for metrics and health under --grpc-mode (--port + 1)", "smg_http_sidecar_port"),
    ] = None

    allowed_media_domains: Annotated[
        tuple[str, ...], flag("Images", "the only hosts that image URLs may name, each HOST or HOST:PORT (none)")
    ] = ()
    max_image_bytes: Annotated[Positive, flag("Images", "maximum size of an image file")] = 20 << 20
    max_image_pixels: Annotated[Positive, flag("Images", "maximum pixels in an image, before resizing")] = 1 << 26

    max_request_memory: Annotated[
        Positive | None, flag("Overload", "bytes for queued requests and unread replies (an eighth of free memory)")
    ] = None
    max_sessions: Annotated[Positive, flag("Overload", "maximum sessions open at once")] = 4096
