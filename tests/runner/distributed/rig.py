"""Runs ranks as threads of the test process, each as its own node on loopback, so torch is imported only once."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from headrace.config.flags import build_args
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.follower import follow
from headrace.runner.distributed.leader import load_on_ranks
from headrace.runner.distributed.rendezvous import rendezvous_address
from headrace.runner.load import NO_FOOTPRINT
from tests.support.checkpoints import TINY_LLAMA
from tests.support.plans import POOL_TOKENS, generate

# The heads and the MLP width are chosen so that shards come out uneven.
CONFIG = TINY_LLAMA | {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "attention_bias": True,
    "mlp_bias": True,
    "max_position_embeddings": 131072,
    "torch_dtype": "float16",
}
PROMPT = [token * 7 % 41 + 3 for token in range(45)]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def node_args(model, size, **flags):
    fixed = {"max_total_tokens": POOL_TOKENS, "threads": 1, "skip_tokenizer_init": True}
    return build_args(model_path=str(model), tp_size=size, nnodes=size, dist_init_addr=free_address(), **fixed | flags)


@contextmanager
def tensor_parallel(model, size, backend=lambda: None, others=None, causes=None, **flags):
    """Loads `model` on `size` ranks. `others` overrides the followers' flags, and `causes` gets why each stopped."""
    args, causes = node_args(model, size, **flags), causes or SimpleQueue()
    monitors = {rank: FailureMonitor(rank, causes.put) for rank in range(1, size)}
    with ThreadPoolExecutor(size) as pool, patch("gc.freeze"):
        try:
            followers = [
                pool.submit(
                    follow,
                    replace(args, node_rank=rank, **others or {}),
                    rank,
                    rendezvous_address(args),
                    monitor,
                    backend(),
                )
                for rank, monitor in monitors.items()
            ]
            leader = load_on_ranks(causes.put, args, backend(), NO_FOOTPRINT)
            yield SimpleNamespace(model=leader, shards=[follower.result()._model for follower in followers])
        finally:
            for monitor in monitors.values():
                monitor.fail("the test has ended")


def run_logprobs(runner, chunk=29):
    """The logprobs of a prompt, and then of a few greedy tokens. Each call is a new request."""
    run_logprobs.allocation += 1
    scored, generated = generate(runner, PROMPT, 4, chunk, run_logprobs.allocation)
    return np.array([each.logprob for each in scored + generated])


run_logprobs.allocation = 0
