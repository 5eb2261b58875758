"""One reply on its way from the engine to a client."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from monokernel.runtime.completion import Chunk, Completion, joined
from monokernel.runtime.generation import Generation

#: The chunks in one event of a stream. Events are written on the loop, and a client may be far behind.
_MOST_IN_AN_EVENT = 64


class Choice:
    """Collects chunks as fast as the engine makes them, however slowly they are taken."""

    def __init__(self, index: int, *, one_call: bool, streamed: bool) -> None:
        self.index = index
        #: Set when the reply is queued. A request's first reply is queued before its response begins.
        self.generation: Generation | None = None
        self.prompt_tokens = 0
        #: Set at the end.
        self.completion: Completion | None = None
        #: Totals of the chunks that were collected: all tokens, and those up to the last of the reasoning.
        self.tokens = self.reasoning_tokens = 0
        #: The calls in the chunks that were taken.
        self.calls = 0
        self._one_call, self._streamed = one_call, streamed
        #: Whether it has the one call that the client asked for.
        self._satisfied = False
        self._chunks: deque[Chunk] = deque()

    @property
    def cut_short(self) -> bool:
        """Whether it was cancelled before it had all that the client asked for."""
        cancelled = self.completion is not None and self.completion.finish_reason == "cancelled"
        return cancelled and not self._satisfied

    @property
    def untaken(self) -> int:
        return len(self._chunks)

    def begin(self, generation: Generation) -> None:
        self.generation, self.prompt_tokens = generation, generation._reply.prompt_tokens

    def cancel(self) -> None:
        if self.generation:
            self.generation.cancel()

    async def collect(
        self, news: asyncio.Event, since: float, observe: Callable[[bool, int, float], None]
    ) -> None:
        """`observe` is told if arriving tokens are the first, how many they are, and after how long."""
        assert self.generation
        async for first in self.generation:
            now, before = perf_counter(), self.tokens
            for chunk in (first, *self.generation.ready()):
                self._keep(chunk)
            news.set()
            if self.tokens > before:
                observe(not before, self.tokens - before, now - since)
                since = now
        self.completion = self.generation.result()

    def take(self) -> Chunk:
        """What has arrived since the last call, as one chunk. A stream may need several calls for that."""
        count = min(self.untaken, _MOST_IN_AN_EVENT) if self._streamed else self.untaken
        chunk = joined([self._chunks.popleft() for _ in range(count)])
        self.calls += len(chunk.tool_calls)
        return chunk

    def _keep(self, chunk: Chunk) -> None:
        if self._satisfied:
            return
        if self._one_call and chunk.tool_calls:
            chunk, self._satisfied = replace(chunk, tool_calls=chunk.tool_calls[:1]), True
            self.cancel()
        self._chunks.append(chunk)
        self.tokens += len(chunk.token_ids)
        if chunk.reasoning:
            self.reasoning_tokens = self.tokens
