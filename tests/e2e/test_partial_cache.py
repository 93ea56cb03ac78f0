"""A server completes a model that another program cached in part, through the real client and a hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models.hub import COMMIT
from tests.support.checkpoints import write_tiny_llama
from tests.support.server import Server


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """Send the headers of a file, or of the list of files, and return the body."""
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if "/tree/" in self.path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(listed).encode()
        else:
            body = files[self.path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", hashlib.sha256(body).hexdigest())
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder that the hub serves."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.folder = write_tiny_llama(tmp_path / "published")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=hub.serve_forever).start()
        yield hub.folder
        hub.shutdown()


def test_the_chat_template_and_the_stop_tokens_are_fetched(published, tmp_path):
    (published / "generation_config.json").write_text('{"eos_token_id": 77}')
    home = tmp_path / "cache" / "models--org--tiny"
    lacking = shutil.ignore_patterns("tokenizer_config.json", "generation_config.json")
    shutil.copytree(published, home / "snapshots" / COMMIT, ignore=lacking)
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(COMMIT)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logit_bias": {"77": 100}}
    with Server("org/tiny", "--threads", 1, "--max-total-tokens", 256) as server:
        assert server.post("/v1/chat/completions", body).json()["choices"][0]["matched_stop"] == 77
