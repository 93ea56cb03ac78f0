import os
import signal
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A test runner started in the background ignores SIGINT, and its children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The oracles' matrices are tiny, and the thread pools of PyTorch and OpenBLAS spin while they wait. With another test
# process on the same cores, that makes an oracle several times slower. Both libraries read this when they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Many container images turn bytecode off, and then each of the hundreds of processes of a run compiles Headrace.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a real tokenizer and chat template."""
    from tests.support.checkpoints import write_tiny_llama

    return str(write_tiny_llama(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
