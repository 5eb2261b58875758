"""Runs the replies that a request asks for, and sends them in its protocol."""

from __future__ import annotations

import asyncio
from time import perf_counter

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from monokernel.errors import MonokernelError
from monokernel.runtime.engine import Engine
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.metrics import Metrics
from monokernel.runtime.server.protocol import Protocol

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
#: The body for more tokens than this is written on a thread. With log-probabilities each is many objects.
_FEW_TOKENS = 32


class GenerationResponse:
    """One task starts the replies, one for each collects its chunks, and one watches for a disconnect.

    Only the request's own task writes, so a client that does not read blocks nothing else.
    """

    def __init__(self, protocol: Protocol, engine: Engine, metrics: Metrics) -> None:
        #: Replies that are in the engine, or on their way to it.
        self.unfinished = protocol.size
        #: Why the replies were abandoned.
        self.failure: ApiError | None = None
        self._protocol, self._engine, self._metrics = protocol, engine, metrics
        self._arrived = perf_counter()
        self._choices: list[Choice] = []
        self._starting: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    def abandon(self, why: ApiError) -> None:
        if self.unfinished:
            self.failure = self.failure or why
            if self._starting:
                self._starting.cancel()
            for choice in self._choices:
                choice.generation.cancel()

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises ApiError if it fails before the response has begun."""
        self._starting = starting = asyncio.create_task(self._start())
        tasks = [starting, asyncio.create_task(self._watch(receive))]
        try:
            await asyncio.wait([starting])
            if not starting.cancelled():
                starting.result()
            collectors = [asyncio.create_task(self._collect(choice)) for choice in self._choices]
            tasks += collectors
            if self.failure:
                self.abandon(self.failure)
            if self._protocol.stream and not self.failure:
                await asyncio.sleep(0)  # Set the device to work before the headers are written.
                return await self._stream(send)
            await asyncio.gather(*collectors)
            if self.failure:
                raise self.failure
            await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            for choice in self._choices:
                choice.generation.cancel()

    async def _start(self) -> None:
        try:
            async for generation in self._protocol.generate():
                self._choices.append(Choice(len(self._choices), generation, one_call=self._protocol.one_call))
        except MonokernelError as error:
            self.failure = ApiError.of(error)
        except RecursionError:
            self.failure = invalid(None, "The request is nested too deeply. Flatten it.")

    async def _whole(self) -> bytes:
        if sum(choice.tokens for choice in self._choices) <= _FEW_TOKENS:
            return self._protocol.whole(self._choices)
        return await asyncio.to_thread(self._protocol.whole, self._choices)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abandon(ApiError(499, "The client has disconnected."))

    async def _collect(self, choice: Choice) -> None:
        try:
            await choice.collect(self._news, self._arrived, self._metrics.observe)
            if choice.cut_short:
                self.abandon(ApiError(503, "The engine cancelled the reply. Send the request again."))
        except Exception as error:
            fault = self._engine.stats().fault is not None
            self.abandon(ApiError(503 if fault else 500, str(error), code="device_fault" if fault else None))
        finally:
            self.unfinished -= 1
            self._news.set()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        live = self._choices
        events = b"".join(map(self._protocol.opening, live))
        while live and not self.failure:
            await self._news.wait()
            self._news.clear()
            events += b"".join(map(self._protocol.progress, live))
            if not self.failure:
                events += b"".join(self._protocol.ending(choice) for choice in live if choice.completion)
                live = [choice for choice in live if not choice.completion]
            if events and live:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
        events += self._protocol.closing(self._choices, self.failure)
        await send({"type": "http.response.body", "body": events})
        while self.unfinished:  # Cancelled replies keep their slots until they are waited for.
            await self._news.wait()
            self._news.clear()
