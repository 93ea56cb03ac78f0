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
from headrace.models.loading.gguf.raw_tensors import RawTensor
from headrace.models.weights.storage import Precision

_NAME: Final = re.compile(r"(blk\.(?P<layer>0|[1-9][0-9]*)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
_OUTSIDE_LAYERS: Final = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_QKV: Final = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
_ATTENTION: Final = _QKV | {"attn_output": "self_attn.o_proj"}
_MLP: Final = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_LAYER: Final = _ATTENTION | _MLP | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_QK_NORMS: Final = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
# The modules of a layer that may have a weight, and those that may have a bias.
_IN_LAYERS: Final = {
    "llama": {"weight": _LAYER, "bias": _ATTENTION | _MLP},
    "qwen2": {"weight": _LAYER, "bias": _QKV},
    "qwen3": {"weight": _LAYER | _QK_NORMS, "bias": _ATTENTION},
}


class GgufTensors:
    """Implements `Tensors` for a GGUF model, so that a family's `build` reads it like a safetensors checkpoint."""

    def __init__(self, path: Path, raw_tensors: Mapping[str, RawTensor], architecture: Architecture) -> None:
        self._path, self._architecture = path, architecture
        self._raw_tensors = {
            self._transformers_name(name): tensor for name, tensor in raw_tensors.items() if name != ROPE_DIVISORS
        }
        self.unread = set(self._raw_tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._raw_tensors

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._raw_tensors.items()}

    def nbytes(self, precision: Precision) -> int:
        return sum(tensor.nbytes(precision) for tensor in self._raw_tensors.values())

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        tensor = self._raw_tensors.get(name)
        if tensor is None:
            # A GGUF file may omit any single bias, but a config field such as `attention_bias` makes the model load the
            # biases of several projections. The missing biases are zero.
            if name.endswith(".bias"):
                return np.zeros(shape, np.float32)
            raise LaunchError(f"{self._path} has no tensor for {name}, which its metadata calls for")
        if tensor.shape != shape:
            shapes = f"shape {list(tensor.shape)}, but the metadata implies {list(shape)}"
            raise LaunchError(f"{tensor.file.path}: {tensor.name} has {shapes}")
        self.unread.discard(name)
        # llama.cpp's converter reorders the rows of a Llama's query and key weights for its own RoPE layout.
        permuted = self._architecture.model_type == "llama" and (".q_proj." in name or ".k_proj." in name)
        return tensor.read(self._architecture.heads.size if permuted else None)

    def _transformers_name(self, name: str) -> str:
        """Translates a GGUF tensor name into transformers' name for the same tensor.

        An unknown tensor is an error and is not skipped, because the model's output may depend on it.
        """
        family = self._architecture.model_type
        if match := _NAME.fullmatch(name):
            layer, module, kind = match.group("layer", "module", "kind")
            if layer and module in (modules := _IN_LAYERS[family][kind]):
                return f"model.layers.{layer}.{modules[module]}.{kind}"
            if not layer and kind == "weight" and module in _OUTSIDE_LAYERS:
                return f"{_OUTSIDE_LAYERS[module]}.weight"
        raise unsupported(self._path, f"tensor {name} in a {family} model")
