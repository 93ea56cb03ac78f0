"""Families and adapter options that are compared with peft, on every backend."""

import numpy as np

from tests.models.conftest import ODD_SHAPE
from tests.support.adapters import LINEAR, write_with_peft
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.oracle import load_oracle

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True},
}
OPTIONS = {
    "default": {},
    "all-linear": {"target_modules": "all-linear", "r": 17, "lora_alpha": 24, "dtype": "bfloat16"},
    "rslora": {"target_modules": LINEAR, "r": 5, "lora_alpha": 3, "use_rslora": True, "dtype": "float16"},
    "patterns": {
        "target_modules": LINEAR,
        "rank_pattern": {"layers.1.self_attn.k_proj": 1, "k_proj": 33, "^model.layers.0.mlp.(up|down)_proj": 2},
        "alpha_pattern": {"0.self_attn.*": 2.5, "down_proj": -4},
    },
    "regex": {"target_modules": r"(?!.*v_proj).*\.1\..*_proj", "exclude_modules": ["gate_proj"]},
    "layers": {"target_modules": ["up_proj", "k_proj", "model.layers.1.self_attn.o_proj"], "layers_to_transform": 0},
    "named-layers": {
        "target_modules": LINEAR,
        "exclude_modules": ".*up_proj",
        "layers_to_transform": [1],
        "layers_pattern": ["h", "layers"],
    },
    **{name: {"init_lora_weights": name, "lora_dropout": 0.5} for name in ("gaussian", "orthogonal", "mica", "nora")},
}
PROMPT = np.random.default_rng(0).integers(331, size=35).tolist()


def write_base(folder, family="llama"):
    config = TINY_LLAMA | ODD_SHAPE | FAMILIES[family] | {"torch_dtype": "float16"}
    return write_checkpoint(folder, config, random_weights(config))


def oracle_with(folder, base, options):
    return write_with_peft(folder, load_oracle(base), task_type="CAUSAL_LM", **OPTIONS[options])
