"""A GGUF model's tensors, with the names and the row order of transformers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Final

import numpy as np

from headrace.backends.ops import HostMatrix
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import unsupported
from headrace.models.architecture import Architecture
from headrace.models.loading.gguf.config import ROPE_DIVISORS
from headrace.models.loading.gguf.stored import Stored
from headrace.models.loading.storage import Precision

_NAME: Final = re.compile(r"(blk\.(?P<layer>0|[1-9][0-9]*)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
_OUTSIDE_LAYERS: Final = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_QKV: Final = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
_ATTENTION: Final = _QKV | {"attn_output": "self_attn.o_proj"}
_MLP: Final = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_LAYER: Final = _ATTENTION | _MLP | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS: Final = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
# The modules of a layer that may have a weight, and those that may have a bias.
_IN_LAYERS: Final = {
    "llama": {"weight": _LAYER, "bias": _ATTENTION | _MLP},
    "qwen2": {"weight": _LAYER, "bias": _QKV},
    "qwen3": {"weight": _LAYER | _HEAD_NORMS, "bias": _ATTENTION},
}


class GgufTensors:
    def __init__(self, path: Path, stored: Mapping[str, Stored], architecture: Architecture) -> None:
        self._path, self._architecture = path, architecture
        self._stored = {self._renamed(name): tensor for name, tensor in stored.items() if name != ROPE_DIVISORS}
        self.unread = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self._stored.items()}

    def nbytes(self, precision: Precision) -> int:
        return sum(stored.nbytes(precision) for stored in self._stored.values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        stored = self._stored.get(name)
        if stored is None:
            if name.endswith(".bias"):  # each is optional in GGUF, and not only a whole group as in config.json
                return np.zeros(shape, np.float32)
            raise LaunchError(f"{self._path} has no tensor for {name}, which its metadata calls for")
        if stored.shape != shape:
            shapes = f"shape {list(stored.shape)}, but the metadata implies {list(shape)}"
            raise LaunchError(f"{stored.file.path}: {stored.name} has {shapes}")
        self.unread.discard(name)
        paired = self._architecture.model_type == "llama" and (".q_proj." in name or ".k_proj." in name)
        return stored.read(self._architecture.heads.size if paired else None)

    def _renamed(self, name: str) -> str:
        """A tensor without a place is refused, since llama.cpp may well compute with it."""
        family = self._architecture.model_type
        if parts := _NAME.fullmatch(name):
            layer, module, kind = parts.group("layer", "module", "kind")
            if layer and module in (modules := _IN_LAYERS[family][kind]):
                return f"model.layers.{layer}.{modules[module]}.{kind}"
            if not layer and kind == "weight" and module in _OUTSIDE_LAYERS:
                return f"{_OUTSIDE_LAYERS[module]}.weight"
        raise unsupported(self._path, f"tensor {name} in a {family} model")
