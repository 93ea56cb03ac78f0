import pytest

from tests.models.hub import install_hub
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint

# No size is a multiple of a SIMD width, and heads * head_dim differs from the hidden size.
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


@pytest.fixture
def hub(tmp_path, config, monkeypatch):
    folder = write_checkpoint(tmp_path / "hub", config, random_weights(config), shards=2)
    for file in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin", "modeling.py"):
        (folder / file).touch()
    return install_hub(folder, tmp_path / "cache", monkeypatch)
