"""Caches each batch slot's token history for penalties as int32. Converting them all anew takes longer than a step."""

from array import array


class PenaltyHistories:
    def __init__(self) -> None:
        self._by_batch_slot: dict[int, tuple[list[int], array[int]]] = {}

    def as_array(self, batch_slot: int, history: list[int]) -> "array[int]":
        """Returns `history` as an int32 array, which is valid until the next call for that batch slot."""
        if batch_slot in self._by_batch_slot:
            known, cached = self._by_batch_slot[batch_slot]
            num_final = max(len(known) - 1, 0)  # the last token may have been pending
            known[num_final:] = history[num_final:]
            # The comparison is fast, because equal tokens are the same objects. It fails once another request has the
            # batch slot.
            if known == history:
                cached[num_final:] = array("i", history[num_final:])
                return cached
        self._by_batch_slot[batch_slot] = history.copy(), array("i", history)
        return self._by_batch_slot[batch_slot][1]
