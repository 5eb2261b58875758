"""Follows the device's faults: logs each, and finds out whether it has passed."""

from __future__ import annotations

import asyncio

from monokernel.runtime.engine import Engine
from monokernel.runtime.server.errors import ApiError
from monokernel.runtime.server.job import Json
from monokernel.runtime.server.log import LOG

#: How long after a fault the device is tried again.
_PROBE_SECONDS = 1.0


class Health:
    """It lives on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last_fault: str | None = None
        self._follower: asyncio.Task[None] | None = None

    def check(self) -> str | None:
        """The device's fault, if it has one. Call it whenever there may be a new one."""
        fault = self._engine.stats().fault
        if fault is not None and self._follower is None:
            LOG.error("Device fault: %s", fault)
            self._last_fault, self._follower = fault, asyncio.create_task(self._follow())
        return fault

    def report(self) -> tuple[Json, int]:
        """The body and the status of `/health`."""
        device = {"device": self._engine.device}
        if (fault := self.check()) is not None:
            return {"status": "fault"} | device | ApiError(503, fault, code="device_fault").body, 503
        return {"status": "ok"} | device | ({"last_fault": self._last_fault} if self._last_fault else {}), 200

    async def _follow(self) -> None:
        """A load balancer sends nothing to a sick server, so no request would show that it is well again."""
        while self._engine.stats().fault is not None:
            if self._engine.stats().lost:
                return
            await asyncio.sleep(_PROBE_SECONDS)
            await asyncio.to_thread(self._engine._runner.probe)
        LOG.warning("The device works again.")
        self._follower = None
