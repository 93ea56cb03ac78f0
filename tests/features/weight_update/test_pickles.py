import io
import os
import pickle
import random
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_sharer
from multiprocessing.reduction import ForkingPickler
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.multiprocessing
from torch.multiprocessing import reductions

from headrace.core.weight_messages import BeginUpdateReq, EndUpdateReq, UpdateFromPickleReq
from headrace.features.weight_update.incoming_tensors import UpdateError
from headrace.features.weight_update.pickles import tensors_in_pickle
from headrace.service.admin.named_tensors import join_rank_pickles
from tests.features.weight_update.rig import KEY, NEW, NORM
from tests.support.trainer import as_torch


@dataclass
class FlattenedTensorMetadata:
    __module__ = "sglang.srt.weight_sync.tensor_bucket"
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


@dataclass
class LocalSerializedTensor:
    __module__ = "sglang.srt.model_executor.model_runner"
    values: list


class Calling:
    """Pickles as a call."""

    def __init__(self, function, *args):
        self._call = function, args

    def __reduce__(self):
        return self._call


@pytest.fixture(autouse=True)
def sglang(monkeypatch):
    """Pickling looks a class up under its module's name."""
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    for kind in (FlattenedTensorMetadata, LocalSerializedTensor):
        monkeypatch.setitem(sys.modules, kind.__module__, module := ModuleType(kind.__module__))
        setattr(module, kind.__name__, kind)


@pytest.fixture(params=["by value", *sorted(torch.multiprocessing.get_all_sharing_strategies())])
def dumps(request, monkeypatch):
    if request.param == "by value":
        return pickle.dumps
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", request.param)
    return lambda content: bytes(ForkingPickler.dumps(content))


def pairs(weights):
    return [(name, as_torch(values)) for name, values in weights.items()]


def bucket(tensors, dtype=torch.uint8):
    parts, metadata = [tensor.flatten().view(dtype) for _, tensor in tensors], []
    for (name, tensor), part in zip(tensors, parts, strict=True):
        start = metadata[-1].end_idx if metadata else 0
        metadata.append(FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, start, start + len(part), len(part)))
    return {"flattened_tensor": torch.cat(parts), "metadata": metadata}


def test_named_tensors_are_copied_before_the_reply(engine, dumps, new_logprobs):
    tensors = pairs(NEW)
    engine.call(BeginUpdateReq)
    engine.call(UpdateFromPickleReq, dumps(tensors))
    for _, tensor in tensors:
        tensor.zero_()
    engine.call(EndUpdateReq)
    assert engine.logprobs() == new_logprobs


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_a_flattened_bucket(engine, dumps, new_logprobs, dtype):
    content = bucket(pairs(NEW), dtype)
    engine.call(UpdateFromPickleReq, dumps(content), flattened=True)
    assert engine.logprobs() == new_logprobs


def test_views_parameters_and_tensors_that_are_pickled_twice(dumps):
    base = torch.arange(60.0).reshape(6, 10)
    tensors = [base, base, base.T, base[2:5, 1::3], base[1].expand(4, 10), torch.nn.Parameter(base.half())]
    content = [*tensors, LocalSerializedTensor([dumps(base[3:])])]
    read = tensors_in_pickle(dumps([("name", tensor) for tensor in content]), flattened=False)
    assert [each.load().tolist() for each in read] == [tensor.tolist() for tensor in [*tensors, base[3:]]]


@pytest.mark.parametrize("inner", [False, True])
def test_the_shared_memory_meant_for_other_ranks_is_released(monkeypatch, inner):
    def dumps(content):
        return bytes(ForkingPickler.dumps(content))

    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_descriptor")
    tensor, held = torch.arange(4.0), set(resource_sharer._resource_sharer._cache)
    if inner:
        payloads = [dumps([(NORM, LocalSerializedTensor([dumps(tensor) for _ in range(3)]))])] * 3
    else:
        payloads = [dumps([(NORM, tensor)]) for _ in range(3)]
    assert len(set(resource_sharer._resource_sharer._cache) - held) == 3
    (read,) = tensors_in_pickle(join_rank_pickles("field", payloads, 3), flattened=False)
    assert read.load().tolist() == tensor.tolist() and set(resource_sharer._resource_sharer._cache) <= held


def test_no_pickle_runs_code(engine, tmp_path, old_logprobs):
    trap = Calling(os.mkdir, str(tmp_path / "ran"))
    saved = io.BytesIO()
    torch.save(trap, saved, _use_new_zipfile_serialization=False)
    storage = Calling(torch.storage._load_from_bytes, saved.getvalue())
    for tensor in [
        trap,
        Calling(getattr, torch.Tensor, "__class__"),
        Calling(torch.load, str(tmp_path)),
        Calling(torch._utils._rebuild_tensor_v2, storage, 0, (32,), (1,)),
        LocalSerializedTensor([pickle.dumps(trap)]),
    ]:
        assert "not on the allowlist" in engine.refusal(UpdateFromPickleReq, pickle.dumps([(NORM, tensor)]))
    assert "not on the allowlist" in engine.refusal(UpdateFromPickleReq, b"\x80\x04ctorch\nTensor.__init__\n.")
    assert not (tmp_path / "ran").exists()
    assert engine.logprobs() == old_logprobs


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(1, (32,), (1,)), (-1, (32,), (1,)), (0, (32,), (2,)), (31, (32,), (-1,)), (0, (32,), (1 << 62,))],
)
def test_a_tensor_must_lie_within_its_storage(offset, shape, strides):
    rebuild, (storage, *_) = torch.ones(32).__reduce_ex__(4)
    with pytest.raises(UpdateError, match="reach outside its storage"):
        tensors_in_pickle(pickle.dumps([(NORM, Calling(rebuild, storage, offset, shape, strides))]), flattened=False)


def test_a_shape_is_checked_before_anything_is_copied(engine):
    huge = torch.ones(1).expand(1 << 20, 1 << 20)
    assert "has shape [1048576, 1048576]" in engine.refusal(UpdateFromPickleReq, pickle.dumps([(KEY, huge)]))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("end_idx", 65, "lies outside flattened_tensor"),
        ("start_idx", -64, "lies outside flattened_tensor"),
        ("dtype", torch.float32, "has 64 bytes, but its shape and dtype call for 128"),
        ("dtype", torch.int16, "is int16, but only bfloat16, float16, float32 are supported"),
        ("name", 7, "is not a flattened bucket"),
    ],
)
def test_a_buckets_metadata_is_checked(engine, field, value, message):
    content = bucket(pairs({NORM: NEW[NORM]}))
    setattr(content["metadata"][0], field, value)
    assert message in engine.refusal(UpdateFromPickleReq, pickle.dumps(content), flattened=True)


def test_a_handle_that_leads_nowhere_is_explained(tmp_path):
    gone = object.__new__(resource_sharer.DupFd)
    gone._id = (str(tmp_path / "gone"), 1)
    for storage, message in [
        (Calling(reductions.rebuild_storage_fd, torch.UntypedStorage, gone, 4), "set_sharing_strategy"),
        (Calling(reductions.rebuild_storage_filename, torch.UntypedStorage, b"", b"/other", 4), "not torch's"),
    ]:
        tensor = Calling(reductions.rebuild_tensor, torch.Tensor, storage, (0, (4,), (1,), False))
        with pytest.raises(UpdateError, match=message):
            tensors_in_pickle(pickle.dumps([(NORM, tensor)]), flattened=False)


def test_a_frozen_sender_times_out(monkeypatch):
    monkeypatch.setattr("headrace.features.weight_update.descriptors.TIMEOUT_SECONDS", 0.05)
    frozen = object.__new__(resource_sharer.DupFd)
    storage = Calling(reductions.rebuild_storage_fd, torch.UntypedStorage, frozen, 4)
    tensor = Calling(reductions.rebuild_tensor, torch.Tensor, storage, (0, (4,), (1,), False))
    with tempfile.TemporaryDirectory() as folder, socket.create_server(f"{folder}/s", family=socket.AF_UNIX):
        frozen._id = (f"{folder}/s", 1)  # `tmp_path` can be too long for a socket
        with pytest.raises(UpdateError, match=r"silent for 0\.05 seconds"):
            tensors_in_pickle(pickle.dumps([(NORM, tensor)]), flattened=False)


def test_a_damaged_pickle_is_read_or_refused():
    rng, whole = random.Random(0), pickle.dumps([(NORM, torch.ones(2, 3))])
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(128)
        with suppress(UpdateError):
            for tensor in tensors_in_pickle(bytes(damaged), flattened=False):
                assert np.shape(tensor.load()) == tensor.shape
