import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.refused(None):
            self.reply(200, {"data": [{"id": "mock"}]})

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.refused(body):
            return
        mock.bodies.append(body)
        mock.before_reply(body)
        prompt = body.get("prompt") or body["messages"][0]["content"]
        generated = min(body["max_tokens"], mock.stops_after)
        reason = "length" if generated == body["max_tokens"] else "stop"
        read = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": read, "completion_tokens": generated} if mock.gives_usage else None
        if not body["stream"]:
            self.reply(200, {"choices": [{"text": "x" * generated, "finish_reason": reason}], "usage": usage})
            return
        piece = {"text": "x"} if "prompt" in body else {"delta": {"content": "x"}}
        frames = [{"choices": [piece]}] * generated + [{"choices": [{"finish_reason": reason}]}]
        if body.get("stream_options"):
            frames.append({"choices": [], "usage": usage})
        lines = [f"data: {json.dumps(frame)}" for frame in frames] + ["data: [DONE]"]
        self.send(200, "text/event-stream", "\r\n\r\n".join([": hello", *mock.spoil(lines), ""]))

    def refused(self, body):
        mock, key = self.server, self.headers["Authorization"]
        if key != mock.authorization:
            self.reply(401, {"error": f"Wrong key: {key}"})
        elif self.path not in mock.routes:
            self.reply(404, {"error": "No such route"})
        elif body and mock.refuses(body):
            self.reply(400, {"error": "Not supported"})
        else:
            return False
        return True

    def reply(self, status, body):
        self.send(status, "application/json", json.dumps(body))

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        with suppress(ConnectionError):  # an interrupted client has gone
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """A mock OpenAI server, whose behaviour a test changes through these attributes."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.bodies = f"http://127.0.0.1:{self.server_port}", []
        self.routes = {"/v1/models", "/v1/completions", "/v1/chat/completions"}
        self.authorization, self.stops_after, self.gives_usage = None, 1000, True
        self.refuses = self.before_reply = lambda body: None
        self.spoil = lambda lines: lines


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()
