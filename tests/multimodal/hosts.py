"""Loopback web servers. No test names any other address."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body() if callable(body) else body)

    def log_message(self, *_):
        pass


@contextmanager
def web_host():
    """Its `pages` give each path's status, headers and body, and `asked` lists the paths that were requested."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.pages, host.asked, host.name = {}, [], f"127.0.0.1:{host.server_port}"
        host.url = f"http://{host.name}"
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield host
        finally:
            host.shutdown()
