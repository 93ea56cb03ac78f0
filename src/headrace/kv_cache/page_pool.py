"""The free list of KV cache pages (vLLM's blocks)."""

from collections.abc import Iterable, Iterator


class PagePool:
    """Hands out returned pages before fresh ones, so that no more memory is touched than was ever needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._returned: list[int] = []
        self._first_fresh = 0

    def __len__(self) -> int:
        return len(self._returned) + self.capacity - self._first_fresh

    def __iter__(self) -> Iterator[int]:
        yield from self._returned
        yield from range(self._first_fresh, self.capacity)

    def take(self) -> int | None:
        if self._returned:
            return self._returned.pop()
        if self._first_fresh == self.capacity:
            return None
        self._first_fresh += 1
        return self._first_fresh - 1

    def give_back(self, pages: Iterable[int]) -> None:
        self._returned.extend(pages)
