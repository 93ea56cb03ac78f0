"""Copies token ids out of a message."""

from collections.abc import Sequence
from typing import Final

from headrace.service.protocol.parsing import slices
from headrace.utils.cancellation import check_cancelled

_MAX_SHARED: Final = 1 << 18  # Interning stops after this many distinct ids, which covers a large vocabulary.


def id_list(ids: Sequence[int]) -> list[int]:
    """Returns the ids of a repeated protobuf field as a list.

    The ids are copied a slice at a time, so that other threads get the GIL in between. They are also interned: equal
    ids share one int object, which cuts the memory of a long list to a fifth.
    """
    shared: dict[int, int] = {}
    copied: list[int] = []
    for piece in slices(ids):
        check_cancelled()
        copied += map(shared.setdefault, piece, piece) if len(shared) < _MAX_SHARED else piece
    return copied
