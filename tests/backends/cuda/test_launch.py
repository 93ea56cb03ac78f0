"""How memory is sized, and what a launch says when it cannot go on."""

import json
from unittest.mock import Mock

import pytest
import torch

from headrace.backends.cuda import CudaBackend, backend, open_gpu
from headrace.backends.cuda.backend import graph_sizes
from headrace.config.flags import parse_launch_args
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.runner.load import load_model
from tests.backends.cuda.standin import StandIn
from tests.support.checkpoints import FAMILIES, TINY_LLAMA

GIB = 1 << 30


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads on a card of 8 GiB, whose largest step peaks at 0.8 GiB. No kernel runs."""
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"max_position_embeddings": 1 << 20}))
    monkeypatch.setattr(StandIn, "peak_memory", lambda *_: 4 * GIB // 5)
    monkeypatch.setattr(CudaBackend, "_build", lambda *_: Mock())
    monkeypatch.setattr(backend, "warmup_batches", lambda limits: iter([None] if limits.max_total_tokens > 1e8 else []))

    def load(memory=8 * GIB, **flags):
        args = ModelArgs(model_path=str(tmp_path), load_format="dummy", **flags)
        return load_model(args, CudaBackend(StandIn(memory=memory), deterministic=False, graph_limit=0)).info

    return load


@pytest.mark.parametrize(("fraction", "gibibytes"), [(None, 6), (0.5, 4), (0.99, 6)])
def test_the_pool_takes_its_share_and_leaves_room_for_steps(load, fraction, gibibytes):
    info = load(mem_fraction_static=fraction)
    assert info.kv_bytes == gibibytes * GIB
    assert (info.limits.max_running_requests, info.limits.chunked_prefill_size) == (256, 2048)


def test_adapters_get_room_that_steps_do_not_need(load, tmp_path):
    assert (load().limits.max_adapters, load(enable_lora=True).limits.max_adapters) == (0, 256)
    assert load().kv_bytes - load(enable_lora=True).kv_bytes == pytest.approx(8 * GIB / 20, rel=1e-3)
    gpu = CudaBackend(StandIn(memory=8 * GIB), deterministic=False, graph_limit=0)
    model = load_model(ModelArgs(model_path=str(tmp_path), load_format="dummy"), gpu)
    assert model.spare_memory() == pytest.approx(6.75 * GIB)  # the stand-in's memory is always free


def test_a_model_with_an_indexer_is_refused(load):
    with pytest.raises(LaunchError, match="the cuda backend cannot be combined with a model with an indexer"):
        load(json_model_override_args=FAMILIES["deepseek_v32"])


def test_a_card_that_is_too_small_names_the_flag(load):
    with pytest.raises(LaunchError, match="the weights need"):
        load(memory=1 << 20)
    with pytest.raises(LaunchError, match=r"2\.0 GiB for steps.*--chunked-prefill-size"):
        load(memory=2 * GIB)


@pytest.mark.parametrize(
    ("owner", "call", "flag"),
    [
        (torch, "empty", "--base-gpu-id"),
        (StandIn, "peak_memory", "--chunked-prefill-size"),
        (CudaBackend, "_build", "--mem-fraction-static"),
    ],
)
def test_running_out_of_memory_names_the_flag(load, monkeypatch, owner, call, flag):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(owner, call, fail)
    with pytest.raises(LaunchError, match=f"out of memory.*{flag}"):
        load()


@pytest.mark.parametrize(
    ("flags", "graphs", "in_flight"),
    [
        ({}, 256, 2),
        ({"cuda_graph_max_bs": 20, "enable_deterministic_inference": True}, 20, 2),
        ({"disable_decode_cuda_graph": True, "disable_overlap_schedule": True}, 0, 1),
    ],
)
def test_flags_reach_the_backend(load, tmp_path, monkeypatch, flags, graphs, in_flight):
    limits = []
    monkeypatch.setattr(backend, "graph_sizes", limits.append)
    monkeypatch.setattr("headrace.runner.load.resolve_device", lambda _: "cuda")
    monkeypatch.setattr("headrace.backends.cuda.open_gpu", {3: StandIn()}.get)
    model = load_model(parse_launch_args(dict(flags, model=tmp_path, load_format="dummy", base_gpu_id=3)))
    assert (limits, model.max_in_flight) == ([graphs], in_flight)
    assert ("deterministic" in model.info.accelerator) == ("enable_deterministic_inference" in flags)


def too_old():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nPlease update.")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"version.cuda": None}, "built without CUDA"),
        ({"cuda.init": too_old}, r"too old.*driver for CUDA 13\.0"),
        ({"cuda.device_count": lambda: 1}, "--base-gpu-id is 1, but 1 can be seen"),
        ({"cuda.get_device_capability": lambda _: (7, 5)}, r"T4 has compute capability 7\.5"),
    ],
)
def test_an_unusable_gpu_is_explained_in_one_line(monkeypatch, changes, named):
    usable = {
        "version.cuda": "13.0",
        "cuda.init": lambda: None,
        "cuda.device_count": lambda: 2,
        "cuda.get_device_name": lambda _: "T4",
    }
    for name, value in (usable | changes).items():
        monkeypatch.setattr(f"torch.{name}", value)
    with pytest.raises(LaunchError, match=f"^cannot use the GPU: .*{named}.*--device cpu$"):
        open_gpu(1)


def test_graph_sizes_end_at_their_limit():
    assert [graph_sizes(limit) for limit in (0, 1, 3, 20)] == [[], [1], [1, 2, 3], [1, 2, 4, 8, 16, 20]]
