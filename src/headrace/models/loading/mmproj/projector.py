"""The base class that turns an mmproj file back into the vision parts of the original checkpoint."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Final

from headrace.formats.gguf.header import GgufHeader, damaged, unsupported
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, as_stored
from headrace.models.loading.gguf.metadata import Metadata
from headrace.models.loading.gguf.raw_tensors import RawTensor, read_raw_tensors

Config = dict[str, Any]

_IN_LAYER: Final = re.compile(r"v\.blk\.(?P<layer>0|[1-9][0-9]{0,8})\.(?P<name>.+)")
_AUDIO_PREFIXES: Final = ("a.", "mm.a.")


class Projector:
    """One value of `clip.projector_type`. An instance describes one file, and has read none of its weights.

    `config` holds the fields to add to the text model's `config.json`, `image_processor` those of
    `preprocessor_config.json`, and `tensors` the vision encoder's tensors under their published names. The constructor
    refuses any key or tensor that the subclass does not account for. An audio encoder in the same file is skipped.
    """

    # For each GGUF architecture that the encoder works with, the entry of `architectures` for the two together.
    architectures: ClassVar[Mapping[str, str]]
    # For each config field that holds a token id, the texts that the token may have, in order of preference.
    special_tokens: ClassVar[Mapping[str, tuple[str, ...]]]
    # These two tables map GGUF's names for modules, or for whole tensors, to the published ones.
    outer_names: ClassVar[Mapping[str, str]]
    layer_names: ClassVar[Mapping[str, str]] = {}
    layer_prefix: ClassVar[str] = ""

    def __init__(self, header: GgufHeader, text_header: GgufHeader) -> None:
        self.path, self.keys = header.path, Metadata(header, "clip.vision.")
        self.text_keys = Metadata(text_header, f"{text_header.fields['general.architecture']}.")
        self.raw_tensors = {
            name: raw for name, raw in read_raw_tensors(header).items() if not name.startswith(_AUDIO_PREFIXES)
        }
        self.hidden_size, self.patch_size = self.keys.size("embedding_length"), self.keys.size("patch_size")
        self.keys.ignore("projector_type", "projection_dim", "feed_forward_length")
        self.read_layers()
        self.config: Final = self.read_config()
        self.image_processor: Final = self.read_image_processor()
        self.keys.reject_unread({})
        self.tensors: Final = self.take_changed_tensors()
        self.tensors.update({self._published_name(name): as_stored(raw) for name, raw in self.raw_tensors.items()})

    def read_layers(self) -> None:
        """Reads the sizes of the transformer layers, if the encoder has any."""

    def read_config(self) -> Config:
        raise NotImplementedError

    def read_image_processor(self) -> Config:
        return {key: self.keys.get(key, tuple[float, float, float]) for key in ("image_mean", "image_std")}

    def take_changed_tensors(self) -> dict[str, LazyTensor]:
        """Restores the tensors that the converter did more than rename, and removes them from `raw_tensors`."""
        return {}

    def raw_tensor(self, name: str) -> RawTensor:
        if name not in self.raw_tensors:
            raise damaged(self.path, f"it has no tensor {name}")
        return self.raw_tensors[name]

    def take(self, name: str, shape: tuple[int, ...]) -> RawTensor:
        """Removes a tensor from `raw_tensors`, and checks its shape."""
        self.raw_tensor(name).expect_shape(shape)
        return self.raw_tensors.pop(name)

    def _published_name(self, name: str) -> str:
        prefix, key, names = "", name, self.outer_names
        if in_layer := _IN_LAYER.fullmatch(name):
            prefix, key, names = f"{self.layer_prefix}.{in_layer['layer']}.", in_layer["name"], self.layer_names
        module, _, suffix = key.rpartition(".")
        if key in names:
            return prefix + names[key]
        if module in names and suffix in ("weight", "bias"):
            return f"{prefix}{names[module]}.{suffix}"
        raise unsupported(self.path, f"tensor {name}")


class VitProjector(Projector):
    """A vision encoder that has transformer layers."""

    def read_layers(self) -> None:
        self.num_layers, self.num_heads = self.keys.size("block_count"), self.keys.size("attention.head_count")
        self.keys.expect("attention.head_count_kv", self.num_heads)
        found = {match["layer"] for match in map(_IN_LAYER.fullmatch, self.raw_tensors) if match}
        if len(found) != self.num_layers:
            raise damaged(self.path, f"clip.vision.block_count is {self.num_layers}, but it has {len(found)} layers")
        # Older converters exchanged the names of the MLP's two layers. As in llama.cpp, the shape tells.
        if self.raw_tensor("v.blk.0.ffn_up.weight").shape[-1] != self.hidden_size:
            other = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."}
            self.raw_tensors = {
                re.sub(r"\.ffn_(up|down)\.", lambda match: other[match[0]], name): raw
                for name, raw in self.raw_tensors.items()
            }
        # The MLP's tensors give its size, because the converters have not always written the right one.
        self.intermediate_size = self.raw_tensor("v.blk.0.ffn_up.weight").shape[0]
