"""Keeps each row's penalty history as 32-bit integers. Converting them all anew would outlast a step."""

from array import array


class Histories:
    def __init__(self) -> None:
        self._rows: dict[int, tuple[list[int], array[int]]] = {}

    def packed(self, row: int, history: list[int]) -> "array[int]":
        """Valid until the next call for that row."""
        if row in self._rows:
            known, packed = self._rows[row]
            settled = max(len(known) - 1, 0)  # the last token may have been pending
            known[settled:] = history[settled:]
            # Quick, because equal tokens are the same objects. It fails once another request has the row.
            if known == history:
                packed[settled:] = array("i", history[settled:])
                return packed
        self._rows[row] = history.copy(), array("i", history)
        return self._rows[row][1]
