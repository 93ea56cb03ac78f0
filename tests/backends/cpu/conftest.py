import pytest

from headrace.backends.cpu import CpuBackend, instruction_sets


@pytest.fixture(params=instruction_sets())
def backend(request):
    """The backend on each instruction set that this machine can run."""
    return CpuBackend(2, request.param)
