"""The page table. From its own copy the host sees what the rows of a launch share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.formats import ceil_div
from monokernel.jit.structs import SHARING
from monokernel.limits import PAGE_SIZE
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.interface import Row

_NOTHING_SHARED = np.zeros((), SHARING.dtype)


class PageTable:
    """But for the one copy in `send`, its work depends only on the pages that change and on the slots.

    If it is `windowed`, a row for each slot's window pages follows the slots' own.
    """

    def __init__(self, gpu: Gpu, slots: int, max_context: int, split: int, *, windowed: bool = False) -> None:
        self._split, self._split_pages = split, split // PAGE_SIZE
        self._limit = ceil_div(max_context, PAGE_SIZE)
        #: The kernel loads a split's entries together.
        self.width = ceil_div(max_context, split) * self._split_pages
        self._entries = np.zeros(((1 + windowed) * slots, self.width), np.uint32)
        self._gpu, self.address = gpu, gpu.upload(self._entries)
        self._staged = gpu.allocate_mapped(self._entries.nbytes)[0]
        #: The ends of each run of entries that the GPU has not been sent.
        self._unsent: list[int] = []
        self.mapped = [0] * slots
        #: For each pair of slots, how many of their first pages are the same.
        self._common = [[0] * slots for _ in range(slots)]
        self._any_shared = False
        self._last: tuple[object, NDArray[np.void]] = (None, _NOTHING_SHARED)

    def map(self, slot: int, first: int, pages: Sequence[int]) -> None:
        if not (0 <= slot < len(self.mapped) and 0 <= first <= self.mapped[slot]):
            raise ValueError(f"Slot {slot} has no page index {first}.")
        if (end := first + len(pages)) > self._limit:
            raise ValueError(f"The pages {pages} do not fit in a slot's {self._limit}, from index {first}.")
        self._unsent += slot * self.width + first, slot * self.width + end
        self._entries[slot, first:end], self.mapped[slot] = pages, end
        for other, mapped in enumerate(self.mapped):
            if other != slot and self._common[slot][other] >= first:
                same = np.equal(*self._entries[[slot, other], first : min(end, mapped)])
                common = first + (len(same) if same.all() else int(same.argmin()))
                self._common[slot][other] = self._common[other][slot] = common
                self._last = (None, _NOTHING_SHARED)
        self._any_shared = max(map(max, self._common)) >= self._split_pages

    def map_window(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """`pages` are numbered within their own pool."""
        if not (0 <= slot < len(self.mapped) and 0 <= first <= (end := first + len(pages)) <= self._limit):
            raise ValueError(f"Slot {slot} has no room for the window pages {pages} from index {first}.")
        row = len(self.mapped) + slot
        self._unsent += row * self.width + first, row * self.width + end
        self._entries[row, first:end] = pages

    def send(self) -> None:
        """Queues one copy of all that has changed, and does not wait for it.

        An earlier copy may still be pending, if no launch will run between the two. Whatever it then reads
        of these changes, this one writes again.
        """
        if self._unsent and (begin := 4 * min(self._unsent)) < (end := 4 * max(self._unsent)):
            self._staged[begin:end] = self._entries.data.cast("B")[begin:end]
            self._gpu.write_later(self.address, self._staged, begin, end)
        self._unsent.clear()

    def sharing(self, rows: Sequence[Row]) -> NDArray[np.void]:
        """A Sharing struct. Only splits that lie wholly before a slot's rows count as shared."""
        if rows[0].slot == rows[-1].slot or not self._any_shared:
            return _NOTHING_SHARED
        key = [(row.slot, row.position // self._split) for row in rows]
        if key != self._last[0]:
            self._last = (key, self._find_sharing(key))
        return self._last[1]

    def _find_sharing(self, rows: list[tuple[int, int]]) -> NDArray[np.void]:
        """Walks the tree of common prefixes. With 16 leaves it has at most 15 shared stretches."""
        cached = dict(reversed(rows))
        result, count = _NOTHING_SHARED.copy(), 0

        def common(a: int, b: int) -> int:
            return min(self._common[a][b] // self._split_pages, cached[a], cached[b])

        pending = [(0, list(cached))]
        while pending:
            begin, (slot, *others) = pending.pop()
            if strangers := [other for other in others if common(slot, other) <= begin]:
                pending.append((begin, strangers))
            friends = [other for other in others if other not in strangers]
            readers = [index for index, row in enumerate(rows) if row[0] == slot or row[0] in friends]
            if not friends:
                result["own"][readers] = begin
                continue
            end = min(common(slot, other) for other in friends)
            result["begin"][count], result["end"][count] = begin, end
            result["readers"][count] = sum(1 << index for index in readers)
            count += 1
            pending.append((end, [slot, *friends]))
        return result
