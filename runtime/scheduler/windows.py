"""The KV of layers with a sliding window, which is kept only near where requests are or may resume."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from enum import IntEnum

from monokernel.limits import PAGE_SIZE
from monokernel.runtime.backends.interface import Capacity, PageRun
from monokernel.runtime.scheduler.pages import pages_for
from monokernel.runtime.scheduler.prefixes import ROOT, Match, PrefixCache, closest
from monokernel.runtime.scheduler.request import Request

#: Past this share of the pool, old landmarks go before prompts, or they would leave a new prompt no room.
_MOST_LANDMARKS = 0.75


class _Worth(IntEnum):
    """What an idle window page is part of. The least are evicted first."""

    REPLY = 0
    PROMPT = 1
    #: The window before the end of a prompt or a reply, or before a branch.
    LANDMARK = 2


@dataclass(slots=True)
class _WindowPage:
    number: int
    holders: int = 0
    worth: _Worth = _Worth.REPLY


class WindowedCache(PrefixCache):
    """A prefix cache in which a page may have a *window page*, with the windowed layers' KV of its positions.

    A request holds those of some of its pages: from a page before its window, since the next prompt often
    parts from it a few tokens early, to `reach` positions ahead, which no launch goes past. So no more are
    held than pages are, nor than a fixed number for each slot. The pool has that many, and is never short.
    """

    def __init__(self, capacity: Capacity, reach: int) -> None:
        for_a_slot = min(pages_for(capacity.window + reach) + 2, pages_for(capacity.max_context))
        if capacity.window_pages < min(capacity.pages, capacity.slots * for_a_slot):
            raise ValueError(f"{capacity} lacks the window pages for launches of {reach} positions")
        super().__init__(capacity.pages, self._drop)
        self.window_pages = capacity.window_pages
        self._window, self._reach = capacity.window, reach
        #: A stack, as the ordinary pool's is.
        self._unused = dict.fromkeys(reversed(range(capacity.pages, capacity.pages + self.window_pages)))
        #: These two go by the number of the ordinary page. The second has those without a holder, by worth.
        self._window_of: dict[int, _WindowPage] = {}
        self._passed: list[OrderedDict[int, None]] = [OrderedDict() for _ in _Worth]

    @property
    def window_pages_idle(self) -> int:
        return sum(map(len, self._passed))

    @property
    def window_pages_held(self) -> int:
        return max(len(self._window_of) - self.window_pages_idle, 0)  # Any thread may ask, at any time.

    def resume(self, request: Request) -> tuple[Match, int]:
        """The longest match whose window is cached, which the request now holds, and `rest`'s window page."""
        tokens = request.tokens[: request.reusable]
        branch, pages, _ = self.match(tokens)
        index, start = len(pages), len(pages) * PAGE_SIZE
        children = self._children.get(pages[-1] if pages else ROOT, [])
        rest, length = closest([child for child in children if child.page in self._window_of], tokens[start:])
        length += start
        while index > self._first(length):
            index -= 1
            if pages[index] not in self._window_of:
                rest, length = None, index * PAGE_SIZE
        self.release(pages[length // PAGE_SIZE :])
        del pages[length // PAGE_SIZE :]

        if index > self._first(length - PAGE_SIZE) and pages[index - 1] in self._window_of:
            index -= 1
        request.window = range(index, len(pages))
        request.landmarks += branch, min(request.reusable, request.prompt_tokens)
        for page in pages[index:]:
            self._add_holders(page, 1)
        return Match(length, pages, rest), self._window_of[rest.page].number if rest else -1

    def continue_from(self, request: Request, source: int) -> list[tuple[int, int]]:
        """Give a newcomer its next window page, and say what to copy so that it begins as `source` does."""
        if source in self._unused:  # Its page was borrowed, and so it needs no copy either.
            self._unused[source] = self._unused.pop(source)
        target = self._allocate(request.pages[request.window.stop])
        request.window = range(request.window.start, request.window.stop + 1)
        return [] if source == target else [(source, target)]

    def slide(self, requests: list[Request]) -> list[PageRun]:
        """Move each one's hold to where its next launch runs, and return what the device has yet to map.

        A launch in flight may still read a page that is given out here. Its new holder writes to it only in
        the next launch.
        """
        for request in requests:
            held = request.window
            if (first := self._first(request.evaluated - PAGE_SIZE)) > held.start:
                self._let_go(request, range(held.start, first))
                request.window = range(first, held.stop)
        mappings: list[PageRun] = []
        for request in requests:
            held, pages = request.window, request.pages
            end = min(pages_for(request.evaluated + self._reach), len(pages))
            for page in pages[held.stop : end]:
                self._allocate(page)
            if (first := max(request.window_mapped, held.start)) < end:
                mappings.append((request.slot, first, [self._window_of[p].number for p in pages[first:end]]))
                request.window, request.window_mapped = range(held.start, end), end
        return mappings

    def leave(self, request: Request) -> None:
        """Call it before the request's pages are released. Its last are the first to be evicted."""
        request.landmarks.append(request.evaluated)
        self._let_go(request, request.window[::-1])

    def _first(self, position: int) -> int:
        """The index of the first page that a row at this position reads."""
        return max(position - self._window + 1, 0) // PAGE_SIZE

    def _let_go(self, request: Request, indices: range) -> None:
        marked = [range(self._first(at - PAGE_SIZE), pages_for(at)) for at in request.landmarks]
        for index in indices:
            worth = _Worth.PROMPT if index * PAGE_SIZE < request.prompt_tokens else _Worth.REPLY
            if any(index in window for window in marked):
                worth = _Worth.LANDMARK
            self._add_holders(request.pages[index], -1, worth)

    def _add_holders(self, page: int, count: int, worth: _Worth = _Worth.REPLY) -> None:
        window_page = self._window_of[page]
        self._passed[window_page.worth].pop(page, None)
        window_page.holders += count
        window_page.worth = max(window_page.worth, worth)
        if not window_page.holders:
            self._passed[window_page.worth][page] = None

    def _allocate(self, page: int) -> int:
        if not self._unused:
            replies, prompts, landmarks = self._passed
            crowded = len(landmarks) > _MOST_LANDMARKS * self.window_pages
            self._drop(next(iter(replies or (prompts if prompts and not crowded else landmarks))))
        number, _ = self._unused.popitem()
        self._window_of[page] = _WindowPage(number, holders=1)
        return number

    def _drop(self, page: int) -> None:
        if window_page := self._window_of.pop(page, None):
            self._passed[window_page.worth].pop(page, None)
            self._unused[window_page.number] = None

    def _exchange(self, page: int, twin: int) -> None:
        """A twin that has lost its window page gets this one's."""
        if own := self._window_of.get(page):
            self._drop(page)
            if twin not in self._window_of:
                del self._unused[own.number]
                self._window_of[twin] = _WindowPage(own.number)
            self._add_holders(twin, own.holders, own.worth)
        super()._exchange(page, twin)
