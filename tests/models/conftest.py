import pytest

from tests.support.checkpoints import TINY_LLAMA

# No size is a multiple of a vector's width, and the heads do not add up to the hidden size.
ODD_SHAPE = {
    "vocab_size": 331,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 256,
}


@pytest.fixture
def config():
    return TINY_LLAMA | ODD_SHAPE
