"""The ids of recent text, so that a history that is sent again is not tokenized again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from sys import getsizeof

#: A token of English takes 15 to 25 bytes, its text included.
MAX_BYTES = 64 << 20
#: What a pair and its place in an OrderedDict take.
_ENTRY_BYTES = 190


class RecentTexts:
    """Remembers what `encode` gives, up to MAX_BYTES. The text that was least recently used goes first."""

    def __init__(self, encode: Callable[[str], list[int]], vocab: int) -> None:
        self._encode = encode
        #: One object for each id. An entry then holds only pointers, which are quick to copy and compare.
        self._numbers = tuple(range(vocab))
        #: Each text's ids, and the bytes that the entry counts for.
        self._entries: OrderedDict[str, tuple[tuple[int, ...], int]] = OrderedDict()
        self._bytes = 0
        self._storing = threading.Lock()

    def ids(self, text: str) -> tuple[int, ...]:
        """Threads may call this together, and none waits for another."""
        try:
            self._entries.move_to_end(text)
            return self._entries[text][0]
        except KeyError:
            pass
        ids = tuple(map(self._numbers.__getitem__, self._encode(text)))
        if self._storing.acquire(blocking=False):
            try:
                self._store(text, ids)
            finally:
                self._storing.release()
        return ids

    def _store(self, text: str, ids: tuple[int, ...]) -> None:
        if text not in self._entries:
            size = getsizeof(text) + getsizeof(ids) + _ENTRY_BYTES
            self._entries[text] = ids, size
            self._bytes += size
        while self._bytes > MAX_BYTES:
            _, (_, size) = self._entries.popitem(last=False)
            self._bytes -= size
