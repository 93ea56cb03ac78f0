"""An OTLP receiver on loopback, over gRPC and over HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.support.server import wait_until


def attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


class Collector:
    def __init__(self):
        self.spans, self.resource = [], None
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.collector = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context=None):  # noqa: N802
        for source in request.resource_spans:
            self.resource = attributes(source.resource)
            self.spans += (span for scope in source.scope_spans for span in scope.spans)
        return pb.ExportTraceServiceResponse()

    def find(self, rid):
        return next((span for span in self.spans if attributes(span).get("gen_ai.response.id") == rid), None)

    def trace(self, rid):
        """Wait for a request's span, and return it with its children."""
        wait_until(lambda: self.find(rid))
        request = self.find(rid)
        return request, [span for span in self.spans if span.parent_span_id == request.span_id]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.collector.Export(pb.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
