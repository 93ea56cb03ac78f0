"""Builds HTTP requests of a given size, and workloads of many requests."""

import base64
import gzip
import io
import json
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from benchmarks.limits.probe import Exchange, Request, post, send
from headrace.service.protocol import limits

Work = Callable[[str], Exchange]  # against the server's URL


def ids(count: int) -> list[int]:
    return [1000 + index * 7919 % 40_000 for index in range(count)]


def generate(new: int = 1, params: dict[str, Any] | None = None, **body: object) -> Request:
    body = body if {"text", "input_ids"} & body.keys() else {"input_ids": [5], **body}
    return post(
        "/generate",
        sampling_params={"max_new_tokens": new, "ignore_eos": True, "temperature": 0, **(params or {})},
        **body,
    )


def chat(messages: list[Any] | None = None, **body: object) -> Request:
    fields = {"max_tokens": 1, "ignore_eos": True, "temperature": 0, **body}
    return post("/v1/chat/completions", messages=messages or [{"role": "user", "content": "Hi"}], **fields)


def samples(count: int, **body: object) -> Request:
    prompts = -(-count // limits.MAX_N)
    return post(
        "/v1/completions", prompt=[[5]] * prompts, n=-(-count // prompts), **{"max_tokens": 1, "temperature": 0, **body}
    )


def scored_prompt(logprobs: int) -> Request:
    prompt = ids(-(-logprobs // 1024))
    return generate(0, input_ids=prompt, return_logprob=True, top_logprobs_num=1023, logprob_start_len=0)


def tokenize(unit: str, size: int) -> Request:
    return post("/tokenize", prompt=(unit * size)[:size])


def padded(size: int, filler: object = None) -> Request:
    """A small call in a body of `size` bytes, or one with `filler` in a field that no server reads."""
    request = generate(padding=filler or "")
    return request if filler else generate(padding="x" * (size - len(request.body)))


def compressed(size: int) -> Request:
    return Request("/generate", gzip.compress(padded(size).body), {"content-encoding": "gzip"}, inflated_bytes=size)


def with_cookie(size: int) -> Work:
    """Sends a large cookie on a raw socket. `http.client` would validate it, and stall the bystander's thread."""
    request = raw(generate()).replace(b"\r\n", b"\r\ncookie: %b\r\n" % (b"x" * size), 1)

    def work(url: str) -> Exchange:
        address = urlsplit(url)
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(request)
            return Exchange(int(connection.recv(1024).split()[1]), len(request))

    return work


def tool_results(count: int) -> Request:
    results = [{"role": "tool", "tool_call_id": "a", "content": "1"}] * count
    return post("/tokenize", messages=[{"role": "user", "content": "Hi"}, *results])


def with_tools(count: int) -> Request:
    parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": f"tide{at}", "parameters": parameters}} for at in range(count)]
    return chat(tools=tools, tool_choice="required", max_tokens=8)


def with_schema(size: int) -> Request:
    schema = json.dumps({"enum": [f"value {index:09}" for index in range(size // 20)]})
    return generate(8, {"json_schema": schema.ljust(size)})


def with_tags(count: int) -> Request:
    tags = [{"begin": f"<f={at:06}>", "schema": {"type": "object"}, "end": "</f>"} for at in range(count)]
    tag = {"type": "structural_tag", "triggers": ["<f="], "structures": tags}
    return generate(8, {"structural_tag": tag})


def with_pages(count: int) -> Request:
    """Returns a request with a PDF. A paused server measures every page, and renders the first two."""
    page = Image.new("1", (600, 800), 1)
    page.save(file := io.BytesIO(), "PDF", save_all=True, append_images=[page] * (count - 1))
    part = {"file_data": f"data:application/pdf;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return replace(chat([{"role": "user", "content": [{"type": "file", "file": part}]}], document={}), leave_after=4)


def with_alternatives(kind: str, size: int) -> Request:
    """A `regex` or an `ebnf` of `size` characters."""
    start, quote = ("root ::= ", '"') if kind == "ebnf" else ("", "")
    text = start + "|".join(f"{quote}word{index:012}{quote}" for index in range(size // 20)) + f"|{quote}"
    return generate(8, {kind: text.ljust(size - len(quote), "a") + quote})


def with_images(count: int, width: int = 8, height: int = 8) -> Request:
    """Returns a request with images. A paused server decodes and resizes them, but never runs the vision encoder."""
    parts = []
    for index in range(count):
        Image.new("L", (width, height), index).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return replace(chat([{"role": "user", "content": parts}]), leave_after=4)


def repeated(request: Request, count: int) -> Work:
    def work(url: str) -> Exchange:
        exchanges = [send(url, request) for _ in range(count)]
        return Exchange(exchanges[-1].status, sum(each.nbytes for each in exchanges))

    return work


def behind_stalled(count: int, start: bytes, request: Request) -> Work:
    """Sends `request` while `count` other connections have sent `start`, and then nothing."""

    def work(url: str) -> Exchange:
        address = urlsplit(url)
        with ExitStack() as stack:
            for _ in range(count):
                connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
                with suppress(ConnectionError):
                    connection.sendall(start)
            time.sleep(1)
            return send(url, request)

    return work


def raw(request: Request, missing: int = 0) -> bytes:
    """Returns the request's bytes on the wire, without the last `missing` bytes."""
    head = f"POST {request.path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(request.body)}\r\n\r\n"
    return head.encode() + request.body[: len(request.body) - missing]
