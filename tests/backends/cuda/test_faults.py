"""A GPU that has faulted never works again, so it must stop the engine. Any other error fails one step."""

import json
from types import SimpleNamespace

import pytest
import torch

from headrace.backends.cuda import CudaBackend
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.messages import GenerateReq, SubmitReq
from headrace.core.sampling import Sampler, StopRule
from headrace.engine.launch import launch_in_thread
from tests.backends.cuda.standin import StandIn
from tests.support.checkpoints import TINY_LLAMA
from tests.support.server import wait_until


def fault(*_):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")


def full(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Returns a function that launches an engine which runs no kernel."""
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    backend = CudaBackend(StandIn(), deterministic=False, graph_limit=0)
    monkeypatch.setattr("headrace.runner.load.resolve_device", lambda _: "cuda")
    monkeypatch.setattr("headrace.runner.load._cuda_backend", lambda _: backend)
    head = SimpleNamespace(x=torch.empty(0), weight=SimpleNamespace(multiply=lambda *_: None), bias=None, cap=None)
    monkeypatch.setattr("headrace.backends.cuda.compiled_model._run", lambda *_: head)
    monkeypatch.setattr(
        "headrace.backends.cuda.compiled_model.sample", lambda *_: SimpleNamespace(add_to=lambda _: None)
    )
    args = ModelArgs(model_path=str(tmp_path), load_format="dummy", max_total_tokens=32, max_running_requests=2)
    return lambda deliver: launch_in_thread(args, deliver)


@pytest.mark.parametrize(
    ("broken", "stops"),
    [
        ({"record_event": lambda _: SimpleNamespace(synchronize=fault)}, True),
        ({"copy": fault, "record_event": fault}, True),
        ({"copy": full}, False),
    ],
    ids=["in a wait", "in a launch", "no fault"],
)
def test_only_a_fault_stops_the_engine(launch, monkeypatch, broken, stops):
    outputs = []
    engine = launch(lambda update: outputs.extend(update.outputs))
    for name, method in broken.items():
        monkeypatch.setattr(StandIn, name, method)
    engine.send(SubmitReq([GenerateReq(0, "r", [1, 2], Sampler(), StopRule(4))]))
    wait_until(lambda: outputs)
    failure = engine.failure
    engine.close()
    assert ("illegal memory access" if stops else "out of memory") in outputs[0].finish_info.reason.message
    assert (failure is not None) == stops


def test_a_fault_while_starting_is_explained_in_one_line(launch, monkeypatch):
    monkeypatch.setattr(StandIn, "record_event", fault)
    with pytest.raises(LaunchError, match=r"^the GPU failed .*illegal memory access.*test-cuda$"):
        launch(print)
