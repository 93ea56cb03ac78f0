"""Caches each batch slot's token history, which the sampling penalties read, as an int32 array.

Converting every request's whole history from a Python list in each step would take longer than the step itself.
"""

from array import array


class PenaltyHistories:
    def __init__(self) -> None:
        self._by_batch_slot: dict[int, tuple[list[int], array[int]]] = {}

    def as_array(self, batch_slot: int, history: list[int]) -> "array[int]":
        """Returns `history` as an int32 array, which is valid until the next call for that batch slot."""
        if batch_slot in self._by_batch_slot:
            cached_list, cached = self._by_batch_slot[batch_slot]
            # The last cached token may have been `PENDING_TOKEN`, the placeholder for a token that was still being
            # sampled, so it is copied again along with the new tokens.
            num_final = max(len(cached_list) - 1, 0)
            cached_list[num_final:] = history[num_final:]
            # The lists differ once the batch slot has been reused for another request, and the array is then rebuilt.
            # Comparing them is fast, because the same request's tokens are the same int objects.
            if cached_list == history:
                cached[num_final:] = array("i", history[num_final:])
                return cached
        self._by_batch_slot[batch_slot] = history.copy(), array("i", history)
        return self._by_batch_slot[batch_slot][1]
