"""A test-only family with four cache groups, whose layers differ in heads, rope and window, and may share KV."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from headrace.backends.ops import HeadShape
from headrace.models.architecture import Architecture
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.registry import FAMILIES
from tests.support.checkpoints import TINY_LLAMA, write_checkpoint


class Layer(NamedTuple):
    heads: HeadShape
    theta: float
    window: int | None
    kv_source: int


LAYERS = [
    Layer(HeadShape(2, 1, 24), 100.0, 37, 0),
    Layer(HeadShape(4, 2, 16), 10_000.0, None, 1),
    Layer(HeadShape(4, 2, 16), 1000.0, 5, 2),
    Layer(HeadShape(4, 1, 16), 500.0, None, 3),  # on two ranks, it has the same heads as layer 1
    Layer(HeadShape(2, 1, 24), 100.0, 37, 0),
]
HIDDEN, INNER, VOCAB, EPS = 32, 64, 320, 1e-5
CONFIG = TINY_LLAMA | {
    "architectures": ["MixedGroupsForCausalLM"],
    "model_type": "mixed_groups",
    "num_hidden_layers": len(LAYERS),
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "vocab_size": VOCAB,
    "rms_norm_eps": EPS,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}


class MixedGroups(Architecture, frozen=True, kw_only=True):
    model_type = "mixed_groups"

    def layer_heads(self, layer):
        return LAYERS[layer].heads

    def layer_rope(self, layer):
        return replace(self.rope, rope_theta=LAYERS[layer].theta)

    def layer_window(self, layer):
        return LAYERS[layer].window

    def kv_source(self, layer):
        return LAYERS[layer].kv_source

    def build(self, weights):
        return build_decoder(self, DecoderOptions(), weights)


def _random_weights():
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    for index, (heads, _, _, source) in enumerate(LAYERS):
        query, kv = heads.query * heads.size, heads.kv * heads.size
        modules = {
            "input_layernorm": (HIDDEN,),
            "post_attention_layernorm": (HIDDEN,),
            "self_attn.q_proj": (query, HIDDEN),
            "self_attn.o_proj": (HIDDEN, query),
            "mlp.gate_proj": (INNER, HIDDEN),
            "mlp.up_proj": (INNER, HIDDEN),
            "mlp.down_proj": (HIDDEN, INNER),
        }
        if source == index:
            modules |= {"self_attn.k_proj": (kv, HIDDEN), "self_attn.v_proj": (kv, HIDDEN)}
        shapes |= {f"model.layers.{index}.{module}": shape for module, shape in modules.items()}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


WEIGHTS = _random_weights()


def write_mixed_groups(folder, monkeypatch):
    """Registers the family for one test, and returns a checkpoint of it."""
    monkeypatch.setitem(FAMILIES, CONFIG["architectures"][0], MixedGroups)
    return str(write_checkpoint(folder, CONFIG, WEIGHTS))


def expected_logprobs(tokens):
    """Returns the logprobs of `tokens[1:]`, from dense masked attention that has no pages or groups."""
    positions, stored = np.arange(len(tokens)), {}
    distance = positions[:, None] - positions

    def linear(x, name):
        return x @ WEIGHTS[f"{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * WEIGHTS[f"{name}.weight"]

    def split(x, name, size):
        return linear(x, name).reshape(len(x), -1, size).transpose(1, 0, 2)

    def rotate(x, theta):
        angles = positions[:, None] * theta ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1])
        (first, second), cos, sin = np.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    x = WEIGHTS["model.embed_tokens.weight"][tokens].astype(np.float64)
    for index, (heads, theta, window, source) in enumerate(LAYERS):
        at = f"model.layers.{index}"
        normed = norm(x, f"{at}.input_layernorm")
        if source == index:
            keys, values = (split(normed, f"{at}.self_attn.{name}_proj", heads.size) for name in "kv")
            stored[index] = np.repeat([rotate(keys, theta), values], heads.query // heads.kv, 1)
        queries, (keys, values) = rotate(split(normed, f"{at}.self_attn.q_proj", heads.size), theta), stored[source]
        visible = (distance >= 0) & (distance < (window or len(tokens)))
        scores = np.where(visible, queries @ keys.transpose(0, 2, 1) / heads.size**0.5, -np.inf)
        x = x + linear(np.concatenate(np.exp(log_softmax(scores)) @ values, -1), f"{at}.self_attn.o_proj")
        normed = norm(x, f"{at}.post_attention_layernorm")
        gate = linear(normed, f"{at}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(normed, f"{at}.mlp.up_proj"), f"{at}.mlp.down_proj")
    return log_softmax(linear(norm(x, "model.norm"), "lm_head"))[positions[:-1], tokens[1:]]
