"""Reference-counted KV pages. The pool deals in page numbers; the memory is the device's."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from monokernel.limits import PAGE_SIZE


def pages_for(positions: int) -> int:
    """How many pages hold that many positions."""
    return -(-positions // PAGE_SIZE)


class PagePool:
    """Every page is either free or has one reference for each of its holders."""

    def __init__(self, size: int, on_free: Callable[[int], None] | None = None) -> None:
        self.size = size
        self._on_free = on_free
        self._references = [0] * size
        # A stack, so that the pages in use stay few and warm.
        self._free = list(reversed(range(size)))

    @property
    def available(self) -> int:
        return len(self._free)

    def references(self, page: int) -> int:
        return self._references[page]

    def allocate(self, count: int) -> list[int]:
        """Take `count` free pages, each with one reference."""
        if count > len(self._free):
            raise ValueError(f"{count} pages were asked for, but {len(self._free)} are free")
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        """Add a reference to pages that are in use."""
        for page in pages:
            self._require_held(page)
            self._references[page] += 1

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each page, and free those that are left with none."""
        for page in reversed(pages):
            self._require_held(page)
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)
                if self._on_free:
                    self._on_free(page)

    def _require_held(self, page: int) -> None:
        if not self._references[page]:
            raise ValueError(f"page {page} is free")
