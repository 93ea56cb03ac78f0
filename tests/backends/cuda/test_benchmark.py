import os
import re

import pytest

from benchmarks import cuda
from benchmarks.cuda_limits import Costs, watching_idleness
from tests.backends.cuda.rig import ON_GPU
from tests.support.checkpoints import TINY_LLAMA
from tests.support.server import wait_until


def test_costs_are_those_of_the_published_model():
    costs, embeddings, norms = Costs(cuda.LLAMA_8B), 128256 * 4096, 65 * 4096
    assert costs.decode_bytes(0) == 2 * (8_030_261_248 - embeddings - norms)
    assert costs.decode_bytes(1) - costs.decode_bytes(0) == 128 << 10
    assert costs.prefill_flops(8192) == costs.decode_bytes(0) - 2 * embeddings + 32 * 4 * 4096 * 4096


def test_idleness_is_read_from_the_middle_of_the_run(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text(f"#!/bin/sh\nprintf '%s\\n' 0 40 98 96 99 99 50 0\ntouch {tmp_path}/printed\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with watching_idleness("0") as idle:
        wait_until((tmp_path / "printed").exists)
    assert idle == [pytest.approx(0.02)]


@pytest.mark.slow
def test_a_tiny_run_fills_the_table(capsys, monkeypatch):
    monkeypatch.setattr(cuda, "PEERS", {})
    cuda.run(cuda.Setup(TINY_LLAMA, "cuda" if ON_GPU else "cpu", matrix_side=64, prompt=40, streams=3, output=16))
    header, _, *rows = capsys.readouterr().out.splitlines()[-5:]
    assert "| Headrace | Headrace, deterministic | transformers |" in header
    assert [len(re.findall(r"\| [1-9][\d,.]* [(|]", row.replace(" | ", " | | "))) for row in rows] == [3, 3, 3]
