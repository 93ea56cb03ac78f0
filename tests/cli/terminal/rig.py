"""A scripted OpenAI server, and a command on a real pseudo-terminal."""

import fcntl
import json
import os
import re
import select
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import TIMEOUT

KEY = "open-sesame"
HEADRACE = [sys.executable, "-m", "headrace"]


def run(*words, **options):
    return subprocess.run([*HEADRACE, *map(str, words)], capture_output=True, timeout=TIMEOUT, **options)


def chunk(reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


def echo(body):
    if body.get("stream"):
        usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
        return 200, [chunk(content="You said "), chunk("stop", content=body["messages"][-1]["content"]), usage]
    return 200, {"id": "r", "choices": [{"text": body["prompt"], "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*((200, {"data": self.server.models}) if self.path == "/v1/models" else (404, "")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if reply := self.server.answer(body):
            self.reply(*reply)

    def reply(self, status, content):
        if streams := isinstance(content, list):
            content = "".join(f"data: {json.dumps(frame)}\n\n" for frame in content)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        with suppress(ConnectionError):  # a killed client has gone
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content, indent=1)).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """A mock server. `answer` returns a status with a body, a text or a list of frames; or None, to hang up."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.bodies, self.answer = f"http://127.0.0.1:{self.server_port}", [], echo
        self.models = [{"id": "mock"}]
        self.released = threading.Event()


class Terminal:
    def __init__(self, *words, **environment):
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 200))
        self.process = subprocess.Popen(
            [*HEADRACE, *map(str, words)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"} | environment,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that Ctrl-C is a signal
        )
        os.close(theirs)
        self._unseen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def until(self, pattern):
        """Returns everything that is printed up to the end of the first match."""
        deadline = time.monotonic() + TIMEOUT
        while not (found := re.search(pattern.encode(), self._unseen, re.DOTALL)):
            assert select.select([self._ours], [], [], max(0, deadline - time.monotonic()))[0], self._unseen
            try:
                self._unseen += os.read(self._ours, 65536)
            except OSError:
                raise AssertionError(f"the command has ended: {self._unseen}") from None
        seen, self._unseen = self._unseen[: found.end()], self._unseen[found.end() :]
        return seen.decode(errors="replace")

    def say(self, keys):
        """Type a line, and return what is printed before the next prompt."""
        self.type(keys + "\r")
        return self.until(r"\n.*>>> ")

    def leave(self):
        self.type("\x04")
        return self.process.wait(TIMEOUT)
