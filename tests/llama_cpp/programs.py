"""Finds and runs llama.cpp's programs.

They are looked up in the folder that LLAMA_CPP_BIN names, or else on PATH. LLAMA_CPP_SOURCE names a copy of llama.cpp's
source, which holds the converter and the tokenizer vectors. It should be of about the same date as the programs.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from headrace.formats.gguf.header import read_header
from tests.support.server import TIMEOUT, wait_until

CONTEXT = 256


def program(name):
    path = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN"))
    assert path, f"{name} was not found. Put llama.cpp's programs on PATH, or set LLAMA_CPP_BIN to their folder."
    return path


def source():
    folder = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
    assert (folder / "convert_hf_to_gguf.py").is_file(), "Set LLAMA_CPP_SOURCE to a copy of llama.cpp's source."
    return folder


def _fail(log):
    if unknown := re.search("unknown model architecture.*", log):
        pytest.skip(f"llama.cpp's programs are too old: {unknown[0]}")
    pytest.fail(log[-3000:])


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        _fail(done.stderr)
    return done


def convert(jobs):
    """Converts checkpoints. `jobs` maps each GGUF file to its checkpoint and flags. Returns the converter's log."""
    arguments = [[str(folder), "--outfile", str(path), *flags] for path, (folder, *flags) in jobs.items()]
    return run(sys.executable, Path(__file__).with_name("convert.py"), source(), json.dumps(arguments)).stderr


def quantize(path, kind, *flags):
    """Writes a copy of the file in one of llama-quantize's types, and returns it."""
    result = path.with_name(f"{path.stem}-{kind}.gguf")
    run(program("llama-quantize"), "--allow-requantize", *flags, path, result, kind, 1)
    return result


def write_flat_importance_matrix(model, path):
    """Writes an importance matrix that ranks all inputs equally. The IQ2 and IQ3 types cannot be made without one."""
    tensors = {name: info.shape for name, info in read_header(model).tensors.items() if len(info.shape) > 1}
    data = struct.pack("<i", len(tensors))
    for name, (*stack, _, inputs) in tensors.items():
        count = inputs * (stack[0] if stack else 1)
        data += struct.pack(f"<i{len(name)}sii{count}f", len(name), name.encode(), 1, count, *[1.0] * count)
    path.write_bytes(data)
    return path


@contextmanager
def llama_server(path, *flags):
    """Serves a file with a float32 KV cache, and yields a function that posts JSON to a route."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        socket = f"{folder}/server.sock"
        options = f"-c {CONTEXT} -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup --host {socket}".split()
        command = [program("llama-server"), "-m", str(path), *options, *flags]
        transport = httpx.HTTPTransport(uds=socket)
        with (
            subprocess.Popen(command, stdout=log, stderr=log) as server,
            httpx.Client(transport=transport, base_url="http://localhost", timeout=TIMEOUT) as client,
        ):

            def is_ready():
                if server.poll() is not None:
                    _fail(Path(log.name).read_text(errors="replace"))
                with suppress(httpx.TransportError):
                    return client.get("/health").is_success

            try:
                wait_until(is_ready)
                yield lambda route, body: client.post(route, json=body).raise_for_status().json()
            finally:
                server.kill()


def ask(path, prompt):
    """Returns llama-server's answer to a prompt of ids: a vector, a score, or sampled tokens with their logprobs."""
    header = read_header(path)
    is_reranker = "cls.output.weight" in header.tensors
    if is_reranker or any(key.endswith(".pooling_type") for key in header.fields):
        with llama_server(path, "--embeddings", *["--pooling", "rank"] * is_reranker) as post:
            (reply,) = post("/embeddings", {"input": prompt, "embd_normalize": -1})
        return {"values": [round(value, 4) for value in reply["embedding"][0][: 1 if is_reranker else None]]}
    with llama_server(path) as post:
        options = {"n_predict": 24, "n_probs": 1, "temperature": 1.5, "min_p": 0, "seed": 0, "ignore_eos": True}
        sampled = post("/completion", {"prompt": prompt} | options)["completion_probabilities"]
    return {"tokens": [each["id"] for each in sampled], "values": [round(each["logprob"], 4) for each in sampled]}
