"""The free list of KV cache pages (vLLM's blocks)."""

from collections.abc import Iterable, Iterator


class PagePool:
    """The free pages of one KV pool.

    `take` prefers a page that was given back to a page that has never been used. The pool's memory is therefore touched
    only as far as the peak demand requires.
    """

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
        """Removes a free page from the pool and returns it, or returns None if there is none."""
        if self._returned:
            return self._returned.pop()
        if self._first_fresh == self.capacity:
            return None
        self._first_fresh += 1
        return self._first_fresh - 1

    def give_back(self, pages: Iterable[int]) -> None:
        self._returned.extend(pages)
