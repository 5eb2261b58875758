"""Drives the runner for coroutines, which must not wait for a step themselves.

Only a coroutine imports asyncio here, so that a program which has none starts sooner.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from monokernel.runtime.reply import Reply
from monokernel.runtime.scheduler.runner import Runner

if TYPE_CHECKING:
    import asyncio

P = ParamSpec("P")
T = TypeVar("T")


async def on_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    import asyncio

    return await asyncio.to_thread(function, *args, **kwargs)


class Pump:
    """One thread for all of an engine's coroutines. It lives while a reply that they awaited is unfinished.

    It runs ahead of its readers, so a slow one gets several chunks at a time and holds nobody up.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._lock = threading.Lock()
        self._replies: dict[Reply, None] = {}
        #: Each waiting future with its reply and the number of chunks that it waits for.
        self._waiters: dict[asyncio.Future[None], tuple[Reply, float]] = {}
        self._running = False

    async def wait(self, reply: Reply, chunks: float) -> None:
        """Return once `reply` is done or has that many chunks. Cancelling the task cancels the reply."""
        import asyncio

        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            with self._lock:
                self._replies[reply] = None
                self._waiters[future] = reply, chunks
                if not self._running:
                    threading.Thread(target=self._run, name="monokernel pump", daemon=True).start()
                    self._running = True
            if not reply.done and len(reply.chunks) < chunks:  # The pump may have just missed this waiter.
                await future
        except BaseException:
            self._runner.cancel(reply)
            raise
        finally:
            self._waiters.pop(future, None)

    def _run(self) -> None:
        while True:
            with self._lock:
                # In this order, no reply that has just finished leaves its waiter behind.
                self._replies = {reply: None for reply in self._replies if not reply.done}
                due = self._due()
                reply = next(iter(self._replies), None)
                self._running = reply is not None
            self._wake(due)
            if reply is None:
                return
            try:
                self._runner.wait(reply, lambda: bool(self._due()))
            except Exception as error:  # The runner has cancelled the reply. Its reader must learn why.
                reply.error = error

    def _due(self) -> list[asyncio.Future[None]]:
        """Readers whose reply is over come last, since they go on to other work, such as their next turn."""
        waiters = sorted(self._waiters.copy().items(), key=lambda waiter: waiter[1][0].done)
        return [future for future, (reply, chunks) in waiters if reply.done or len(reply.chunks) >= chunks]

    def _wake(self, futures: list[asyncio.Future[None]]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for future in futures:
            self._waiters.pop(future, None)
            by_loop.setdefault(future.get_loop(), []).append(future)
        for loop, theirs in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, theirs)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
