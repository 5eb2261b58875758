"""One request for completions, from its order to the last byte of its response."""

from __future__ import annotations

import asyncio
from time import perf_counter

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from monokernel.errors import MonokernelError
from monokernel.runtime.engine import Engine
from monokernel.runtime.server.choices import Choice
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.formats import Format, event
from monokernel.runtime.server.metrics import Metrics
from monokernel.runtime.server.orders import Order

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class Exchange:
    """A task for each reply collects its chunks, and another watches for a disconnect.

    Only the request's own task writes, so a client that does not read blocks nothing else.
    """

    def __init__(self, order: Order, engine: Engine, metrics: Metrics) -> None:
        #: Replies that are in the engine, or on their way to it.
        self.unfinished = order.size
        #: Why the replies were abandoned.
        self.failure: ApiError | None = None
        self._order, self._engine, self._metrics = order, engine, metrics
        self._format = Format(order, engine)
        self._arrived = perf_counter()
        self._choices: list[Choice] = []
        self._news = asyncio.Event()

    def abandon(self, why: ApiError) -> None:
        if self.unfinished:
            self.failure = self.failure or why
            for choice in self._choices:
                choice.generation.cancel()

    async def run(self, scope: Scope, receive: Receive, send: Send, *, may_block: bool) -> None:
        """Raises ApiError if it fails before the response has begun.

        Rendering and tokenizing take milliseconds, so they get a thread unless they `may_block` the loop.
        """
        tasks = [asyncio.create_task(self._watch(receive))]
        try:
            if may_block:
                self._start()
            else:
                await asyncio.to_thread(self._start)
            tasks += [asyncio.create_task(self._collect(choice)) for choice in self._choices]
            if self.failure:
                self.abandon(self.failure)
            if self._order.stream and not self.failure:
                await asyncio.sleep(0)  # Set the device to work before the headers are written.
                return await self._stream(send)
            await asyncio.gather(*tasks[1:])
            if self.failure:
                raise self.failure
            await Response(self._format.whole(self._choices), media_type="application/json")(
                scope, receive, send
            )
        finally:
            for task in tasks:
                task.cancel()

    def _start(self) -> None:
        order = self._order
        try:
            for index, (prompt, params) in enumerate(order.choices()):
                if self.failure:
                    break
                generation = self._engine.generate(prompt, params, **order.options)
                self._choices.append(Choice(index, generation, one_call=order.one_call))
        except MonokernelError as error:
            self.failure = ApiError.of(error)
        except RecursionError:
            self.failure = invalid(None, "The request is nested too deeply. Flatten it.")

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
        events = b"".join(map(self._format.opening, live))
        while live and not self.failure:
            await self._news.wait()
            self._news.clear()
            events += b"".join(map(self._format.progress, live))
            if not self.failure:
                events += b"".join(self._format.ending(choice) for choice in live if choice.completion)
                live = [choice for choice in live if not choice.completion]
            if events and live:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
        events += event(self.failure.body) if self.failure else self._format.closing(self._choices)
        await send({"type": "http.response.body", "body": events})
        while self.unfinished:  # Cancelled replies keep their slots until they are waited for.
            await self._news.wait()
            self._news.clear()
