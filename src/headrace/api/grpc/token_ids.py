"""Copies token ids out of a message."""

from collections.abc import Sequence
from typing import Final

from headrace.service.protocol.parsing import slices
from headrace.utils.cancellation import check_cancelled

_MAX_SHARED: Final = 1 << 18  # the most ids to intern, which is the size of a large vocabulary


def id_list(ids: Sequence[int]) -> list[int]:
    """Returns the ids as a list.

    It copies them in slices, so that other threads get the GIL. Equal ids share one int object, which cuts the list's
    memory to a fifth.
    """
    shared: dict[int, int] = {}
    copied: list[int] = []
    for piece in slices(ids):
        check_cancelled()
        copied += map(shared.setdefault, piece, piece) if len(shared) < _MAX_SHARED else piece
    return copied
