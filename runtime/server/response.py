"""Runs the replies that a request asks for, and sends them in its protocol."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine
from time import perf_counter

from starlette.types import Receive, Send

from monokernel.errors import MonokernelError
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError, disconnected
from monokernel.runtime.server.job import Served
from monokernel.runtime.server.metrics import Metrics
from monokernel.runtime.server.protocol import Protocol

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
#: The body for more tokens than this is written on a thread. With log-probabilities each is many objects.
_FEW_TOKENS = 32
#: Other requests get a turn after each so many bytes of a response.
_PIECE_BYTES = 64 << 10


class GenerationResponse:
    """One task starts the replies, one for each collects its chunks, and one watches for a disconnect.

    Only the request's own task writes, so a client that does not read blocks nothing else.
    """

    def __init__(self, protocol: Protocol, served: Served, metrics: Metrics, slots: int) -> None:
        job = protocol.job
        #: Replies that are in the engine, or on their way to it.
        self.unfinished = job.size
        #: Why the replies were abandoned.
        self.failure: ApiError | None = None
        self._protocol, self._served, self._metrics = protocol, served, metrics
        self._arrived = perf_counter()
        one_call = not job.parallel_tool_calls
        self._choices = [Choice(i, one_call=one_call, streamed=protocol.stream) for i in range(job.size)]
        # The engine serves in order of arrival. So replies that outnumber its slots join it a few at a time,
        # and leave a slot for other requests.
        self._at_once = job.size if job.size <= slots else max(slots - 1, 1)
        self._places = asyncio.Semaphore(self._at_once)
        #: The tasks that queue replies.
        self._starters: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()

    def abandon(self, why: ApiError) -> None:
        if self.unfinished:
            self.failure = self.failure or why.copy()
            self._cancel()

    async def run(self, receive: Receive, send: Send) -> None:
        """Raises ApiError if it fails before the response has begun."""
        tasks = [asyncio.create_task(self._watch(receive))]
        try:
            await self._as_starter(self._start_first())
            collectors = [asyncio.create_task(self._collect(choice)) for choice in self._choices]
            tasks += collectors
            if self._protocol.stream and not self.failure:
                await asyncio.sleep(0)  # Set the device to work before the headers are written.
                return await self._stream(send)
            await asyncio.gather(*collectors)
            if self.failure:
                raise self.failure
            await send_json(await self._whole(), send)
        finally:
            for task in tasks:
                task.cancel()
            self._cancel()

    def _cancel(self) -> None:
        for task in self._starters:
            task.cancel()
        for choice in self._choices:
            choice.cancel()

    async def _as_starter(self, work: Coroutine[None, None, None]) -> None:
        """Do `work` unless the request is abandoned meanwhile, and abandon it if the engine refuses."""
        self._starters.add(task := asyncio.create_task(work))
        await asyncio.wait([task])
        try:
            if not task.cancelled():
                task.result()
        except (MonokernelError, RecursionError) as error:
            self.abandon(ApiError.of(error))

    async def _start_first(self) -> None:
        """Whatever would refuse any of the replies does so here, before the response has begun."""
        await self._protocol.prepare()
        job = self._protocol.job
        for which in range(math.ceil(self._at_once / job.n), len(job.prompts)):
            await job.check(which, self._served)
        for choice in self._choices[: self._at_once]:
            await self._start(choice)

    async def _start(self, choice: Choice) -> None:
        choice.begin(await self._protocol.job.start(choice.index, self._served))

    async def _whole(self) -> bytes:
        if sum(choice.tokens for choice in self._choices) <= _FEW_TOKENS:
            return self._protocol.whole(self._choices)
        return await asyncio.to_thread(self._protocol.whole, self._choices)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abandon(disconnected())

    async def _collect(self, choice: Choice) -> None:
        try:
            async with self._places:
                if not choice.generation and not self.failure:
                    await self._as_starter(self._start(choice))
                if choice.generation:
                    await choice.collect(self._news, self._arrived, self._metrics.observe)
            if choice.cut_short:
                self.abandon(ApiError(503, "The engine cancelled the reply. Send the request again."))
        except Exception as error:
            self.abandon(ApiError.failed(error, self._served.engine.stats().fault))
        finally:
            self.unfinished -= 1
            self._news.set()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        live = list(self._choices)
        events = b"".join(map(self._protocol.opening, live))
        while live and not self.failure:
            if not any(choice.untaken or choice.completion for choice in live):
                await self._news.wait()
            self._news.clear()
            for choice in list(live):
                events += self._protocol.progress(choice) if choice.untaken else b""
                if choice.completion and not choice.untaken and not self.failure:
                    events += self._protocol.ending(choice)
                    live.remove(choice)
                if len(events) > _PIECE_BYTES:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                    await asyncio.sleep(0)  # A write that does not block gives other streams no turn.
            if events and live:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
        events += self._protocol.closing(self._choices, self.failure)
        await send({"type": "http.response.body", "body": events})
        while self.unfinished:  # Cancelled replies keep their slots until they are waited for.
            await self._news.wait()
            self._news.clear()


async def send_json(body: bytes, send: Send) -> None:
    """In pieces, since the HTTP server copies what it is given."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for start in range(0, len(body), _PIECE_BYTES):
        if start:
            await asyncio.sleep(0)
        end = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})
