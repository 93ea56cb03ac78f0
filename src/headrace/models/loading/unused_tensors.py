"""Judges the tensors that a checkpoint holds and its model did not ask for."""

import logging
import re
from collections.abc import Iterable
from typing import Final

from headrace.backends.dtypes import widen
from headrace.backends.quantized import dense
from headrace.core.errors import LaunchError
from headrace.models.loading.parameters import is_often_unused
from headrace.models.loading.tensors import Tensors

logger = logging.getLogger(__name__)

# The group is the part of the decoder that a weight or a bias belongs to.
_IN_DECODER: Final = re.compile(r"((?:model\.)?layers\.\d+|lm_head)\.(?:.+\.)?(?:weight|bias)")


def check_unused(tensors: Tensors, held: Iterable[str], overridden: bool) -> None:
    """A tensor that a served layer ignores makes answers wrong. A user who overrides the config may mean to drop it."""
    if not (names := sorted(name for name in tensors.unread if not is_often_unused(name))):
        return
    served = {match[1] for match in map(_IN_DECODER.fullmatch, held) if match}
    shapes, unused = tensors.shapes(), []
    for name in names:
        if (match := _IN_DECODER.fullmatch(name)) and match[1] in served and name in shapes:
            # AutoGPTQ saves a bias of zeros for each module that has none.
            if name.endswith(".bias") and not widen(dense(tensors.read(name, shapes[name]))).any():
                continue
            if not overridden:
                raise LaunchError(
                    f"the checkpoint has {name}, which config.json has no use for, so answers would be wrong; "
                    "correct the config with --json-model-override-args"
                )
        unused.append(name)
    if unused:
        logger.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
