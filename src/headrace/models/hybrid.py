"""The base classes of hybrid families, in which most layers have a recurrent state in place of attention."""

import math
import re
from typing import Annotated, Any, ClassVar, Final

from msgspec import Meta

from headrace.backends.backend import CacheGroup
from headrace.backends.ops import StateShape
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.layers.decoder import LayerSpec, SelfAttention, Sublayer
from headrace.models.layers.recurrent import conv_widths, in_proj_widths
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape, concatenated, flattened

MAX_STATE_SIZE: Final = 1024  # the most rows or columns of a head's matrix

ConvKernel = Annotated[int, Meta(ge=1, le=8)]
StateSize = Annotated[int, Meta(ge=1, le=MAX_STATE_SIZE)]
TimeStep = Annotated[float, Meta(ge=0)]

_CONV_WEIGHT: Final = re.compile(r".*\.conv1d_\w+\.weight")
_OLD_LAYER_TYPES: Final = {"mamba": "linear_attention", "attention": "full_attention"}


class Hybrid(Architecture, frozen=True, kw_only=True):
    """A model whose `layer_types` say which layers have attention, and which are recurrent.

    A family gives the shape of its recurrent layers in `state_shape`, loads one in `recurrent_sublayer`, and passes
    `mixer` to `build_decoder` as its `attention`. The recurrent layers form the model's last cache group.
    """

    recurrent_layer_type: ClassVar[str] = "linear_attention"

    sliding_window: None = None

    @property
    def state_shape(self) -> StateShape:
        """The shape of the whole model's recurrent layers. A sublayer reads its rank's share from its cache group."""
        raise NotImplementedError

    def recurrent_sublayer(self, layer: LayerSpec) -> Sublayer:
        raise NotImplementedError

    def mixer(self, layer: LayerSpec) -> Sublayer | None:
        """Loads the layer's attention or recurrent sublayer, if it has either."""
        if self.is_recurrent(layer.index):
            return self.recurrent_sublayer(layer)
        return SelfAttention(layer) if self.has_attention(layer.index) else None

    def is_recurrent(self, layer: int) -> bool:
        return self.layer_types[layer] == self.recurrent_layer_type

    def has_attention(self, layer: int) -> bool:
        return self.layer_types[layer] == "full_attention"

    @property
    def supported_layer_types(self) -> tuple[str, ...]:
        return "full_attention", self.recurrent_layer_type

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        groups, layers = super().cache_groups(), list(filter(self.is_recurrent, range(self.num_hidden_layers)))
        return (*groups, CacheGroup.recurrent(layers, self.state_shape)) if layers else groups

    @property
    def fused_modules(self) -> FusedModules:
        shape = self.state_shape
        return {"in_proj": concatenated(in_proj_widths(shape)), "conv1d": concatenated(conv_widths(shape))}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """Skips the multi-token prediction (MTP) layers, and flattens each convolution's weight into a vector."""
        if name.startswith(("mtp.", "model.mtp.")):
            return []
        mapped = super().map_weights(name, shape)
        return [flattened(each) if _CONV_WEIGHT.fullmatch(each.name) else each for each in mapped]

    def check(self) -> None:
        if len(self.layer_types) < self.num_hidden_layers:
            raise LaunchError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        super().check()


class Mamba2Hybrid(Hybrid, frozen=True, kw_only=True):
    """What the configs of Nemotron-H and Granite 4 have in common."""

    time_step_limit: tuple[TimeStep, TimeStep] = (0.0, math.inf)

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Translates the older names of the layer types, and the object that transformers saves for an infinity."""
        fields = dict(fields)
        layer_types = fields.pop("layers_block_type", None) or fields.get("layer_types")
        if isinstance(layer_types, list):
            fields["layer_types"] = [_OLD_LAYER_TYPES.get(str(each), each) for each in layer_types]
        if isinstance(limits := fields.get("time_step_limit"), list):
            fields["time_step_limit"] = [math.inf if each == {"__float__": "Infinity"} else each for each in limits]
        return fields

    def check(self) -> None:
        super().check()
        if self.time_step_limit[0] > self.time_step_limit[1]:
            raise LaunchError(f"time_step_limit {list(self.time_step_limit)} must give the lower limit first")
