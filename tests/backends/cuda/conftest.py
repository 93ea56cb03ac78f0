"""With a GPU these tests run on it. Without one, kernels run in Triton's interpreter, on a stand-in for the device."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before triton is imported
    torch.set_num_threads(1)
    from tests.backends.cuda import interpreter

    interpreter.adapt()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the quick part, which CI runs")


def pytest_report_header():
    return f"kernels run on: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the interpreter'}"


@pytest.fixture(autouse=True)
def _launches_never_wait(monkeypatch):
    """On a GPU, torch raises if anything in a launch waits for the device."""
    if not torch.cuda.is_available():
        return
    from headrace.backends.cuda.compiled_model import CudaCompiledModel

    launch = CudaCompiledModel.launch

    def checked(compiled, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(compiled, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(CudaCompiledModel, "launch", checked)
