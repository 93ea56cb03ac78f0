"""Ranks as threads of the test's process, each a machine of its own on loopback, so torch is imported only once."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.follower import follow
from headrace.runner.distributed.leader import load_on_ranks
from headrace.runner.distributed.rendezvous import meeting_place
from headrace.runner.load import NOTHING
from tests.support.checkpoints import TINY_LLAMA
from tests.support.plans import POOL_TOKENS, generate

# Its heads and its MLP divide evenly by no number of ranks but three.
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
    return ServerArgs(model_path=str(model), tp_size=size, nnodes=size, dist_init_addr=free_address(), **fixed | flags)


@contextmanager
def spread(model, size, backend=lambda: None, others=None, causes=None, **flags):
    """`others` changes the flags of every rank but the first. `causes` hears why each rank stopped."""
    args, causes = node_args(model, size, **flags), causes or SimpleQueue()
    fuses = {rank: FailureMonitor(rank, causes.put) for rank in range(1, size)}
    with ThreadPoolExecutor(size) as pool, patch("gc.freeze"):
        try:
            followers = [
                pool.submit(
                    follow, replace(args, node_rank=rank, **others or {}), rank, meeting_place(args), fuse, backend()
                )
                for rank, fuse in fuses.items()
            ]
            whole = load_on_ranks(causes.put, args, backend(), NOTHING)
            yield SimpleNamespace(model=whole, shards=[follower.result()._model for follower in followers])
        finally:
            for fuse in fuses.values():
                fuse.blow("the test has ended")


def scores(runner, chunk=29):
    """The logprobs of a prompt, and then of a few greedy tokens. Each call is a new request."""
    scores.allocation += 1
    scored, drawn = generate(runner, PROMPT, 4, chunk, scores.allocation)
    return np.array([each.logprob for each in scored + drawn])


scores.allocation = 0
