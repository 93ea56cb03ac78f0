"""Bodies with a `Content-Encoding`."""

import gzip
import json
import zlib

import pytest

from headrace.api.http.body.encodings import zstd
from headrace.service.protocol.limits import MAX_BODY_BYTES

ENCODINGS = [
    ("gzip", gzip.compress),
    ("GZIP, identity", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    ("zstd", zstd.compress),
    ("zstd", lambda body: zstd.compress(body[:9]) + zstd.compress(body[9:])),
]


def send(server, encoding, content):
    return server.http.post("/tokenize", content=content, headers={"content-encoding": encoding})


@pytest.mark.parametrize(("encoding", "compress"), ENCODINGS)
@pytest.mark.parametrize("size", [0, 1 << 18, 3 << 20])
def test_a_compressed_body_is_served_like_a_plain_one(server, encoding, compress, size):
    body = json.dumps({"prompt": "Hello, world"}).encode().rjust(size)
    assert send(server, encoding, compress(body)).json()["tokens"] == send(server, "identity", body).json()["tokens"]


@pytest.mark.parametrize(("encoding", "compress"), ENCODINGS[::2])
def test_the_limit_applies_after_inflating(server, encoding, compress):
    response = send(server, encoding, compress(b" " * (MAX_BODY_BYTES + 1)))
    assert response.status_code == 413 and "inflated" in response.text


@pytest.mark.parametrize(("encoding", "compress"), ENCODINGS[::2])
def test_a_broken_body_is_refused_by_its_encoding_s_name(server, encoding, compress):
    whole = compress(b'{"prompt": "Hello"}')
    for content in (whole[:-2], whole + b"\xff" * 20, b"\xff" * 20):
        response = send(server, encoding, content)
        assert response.status_code == 400 and f"not valid {encoding}" in response.text


@pytest.mark.parametrize("encoding", ["br", "gzip, zstd"])
def test_an_unknown_encoding_gets_415_by_name(server, encoding):
    response = send(server, encoding, b"{}")
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "gzip, deflate, zstd")
    assert repr(encoding) in response.text
