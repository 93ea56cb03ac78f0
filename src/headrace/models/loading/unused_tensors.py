"""Reports the tensors that a checkpoint has and its model did not load."""

import logging
import re
from collections.abc import Iterable, Set
from typing import Final

from headrace.backends.dtypes import widen
from headrace.backends.quantized import dequantize
from headrace.core.errors import LaunchError
from headrace.models.weights.tensors import Tensors

logger = logging.getLogger(__name__)

# Captures the decoder layer, or the LM head, that a weight or bias belongs to.
_IN_DECODER: Final = re.compile(r"((?:model\.)?layers\.\d+|lm_head)\.(?:.+\.)?(?:weight|bias)")
# The first two are buffers that older checkpoints save, although the config determines their values. The others belong
# to BERT's pooler or to the LM head, which an embedding model does not load.
_IGNORABLE_SUFFIXES: Final = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
    "lm_head.weight",
)


def is_ignorable_tensor(name: str) -> bool:
    """Returns whether a model that has no such parameter should ignore this tensor without a warning."""
    return name.endswith(_IGNORABLE_SUFFIXES)


def check_unused(tensors: Tensors, loaded: Iterable[str], overridden: bool, planned: Set[str] = frozenset()) -> None:
    """Raises `LaunchError` for an unread weight or bias in a decoder layer or LM head that the model uses.

    Ignoring such a tensor would give wrong output. Any other unread tensor only causes a warning. `loaded` has the
    names of the tensors that the model did load. If the user has `overridden` the config, dropping a tensor may be
    deliberate, so this only warns. The tensors in `planned` count as read.
    """
    if not (names := sorted(name for name in tensors.unread - planned if not is_ignorable_tensor(name))):
        return
    used_layers = {match[1] for match in map(_IN_DECODER.fullmatch, loaded) if match}
    shapes, unused = tensors.shapes(), []
    for name in names:
        if (match := _IN_DECODER.fullmatch(name)) and match[1] in used_layers and name in shapes:
            # AutoGPTQ saves a bias of zeros for each module that has none.
            if name.endswith(".bias") and not widen(dequantize(tensors.read(name, shapes[name]))).any():
                continue
            if not overridden:
                raise LaunchError(
                    f"the checkpoint has {name}, which config.json has no use for, so answers would be wrong; "
                    "correct the config with --json-model-override-args"
                )
        unused.append(name)
    if unused:
        logger.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
