"""Reads a whole checkpoint as a weight update."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import numpy as np
from msgspec import structs

from headrace.config.model_args import ModelArgs
from headrace.features.weight_update.incoming_tensors import IncomingTensor, UpdateError
from headrace.features.weight_update.pending import PendingUpdate
from headrace.models.architecture import Architecture
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.model import LoadedModel

# The same model may have different values in these config fields, depending on the library or format that wrote it.
# `_settings` therefore skips them, and compares the values that are derived from them where they matter.
_FORMAT_DEPENDENT: Final = frozenset({
    "num_key_value_heads", "head_dim", "layer_types", "quantization_config", "max_position_embeddings",
    "rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings",
    "rope_local_scaling", "sliding_window", "sliding_window_pattern", "use_sliding_window", "max_window_layers",
    "mlp_layer_types", "full_attention_interval", "full_attn_idxs", "output_gate_type",
    "global_head_dim", "num_global_key_value_heads", "per_layer_config",
})  # fmt: skip


def add_checkpoint(update: PendingUpdate, path: str, args: ModelArgs, model: LoadedModel) -> str:
    """Adds a checkpoint's tensors to the update, and returns its format.

    As at launch, config overrides apply and tensors that the model lacks are skipped.
    """
    revision = args.revision if path == args.model_path else None
    # A launch with random weights may have left out the vision encoder without being told to.
    args = structs.replace(args, language_model_only=model.config.architecture.language_model_only)
    checkpoint = open_checkpoint(
        structs.replace(args, model_path=path, revision=revision, load_format="auto", quantization=None)
    )
    ours, theirs = _settings(model.config.architecture), _settings(checkpoint.config.architecture)
    for (field, served), (_, offered) in zip(ours, theirs, strict=True):
        if served != offered:
            values = "" if isinstance(served, bytes) else f" ({offered!s}, not {served!s})"
            raise UpdateError(f"{path} differs from the served model in {field}{values}; only weights can be updated")
    tensors, params = checkpoint.open_tensors(), model.weights.parameters
    shapes = {name: shape for name, shape in tensors.shapes().items() if name in params}
    found = {params[name] for name in shapes}
    # The remaining parameters are absent from the checkpoint. Reading one fails, unless the format has a default.
    shapes |= {name: target.shape for name, target in params.items() if target not in found}
    incoming = (IncomingTensor(name, shape, partial(tensors.read, name, shape)) for name, shape in shapes.items())
    update.add(incoming, keep=False, are_mapped=True)
    return checkpoint.format


def _settings(architecture: Architecture) -> Iterator[tuple[str, Any]]:
    """Yields the settings that affect the computation, under their `config.json` names.

    A value that is too long to show in an error message is given as bytes.
    """
    layers, groups = range(architecture.num_hidden_layers), architecture.cache_groups()
    yield "model_type", architecture.model_type
    for field, value in structs.asdict(architecture).items():
        if field not in _FORMAT_DEPENDENT:
            yield field, np.float32(value) if isinstance(value, float) else value
    yield "rope_theta", np.float32(architecture.rope.rope_theta)
    for layer in layers:
        yield "num_key_value_heads", architecture.layer_heads(layer).kv
        yield "head_dim", architecture.layer_heads(layer).size
    yield "sliding_window", ", ".join(str(group.window) for group in groups if group.window) or "0"
    yield "layer_types", str([group.layers for group in groups]).encode()
    for layer in layers:
        frequencies, scale = architecture.rotary_args(layer)
        scales = np.array([scale, architecture.rope.softmax_scale_factor], np.float32)
        yield "rope_scaling", scales.tobytes() + frequencies.tobytes()
