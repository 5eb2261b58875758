"""The server's log."""

from __future__ import annotations

import logging
import os
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from starlette.requests import Request

from monokernel.runtime.server.errors import ApiError

LOG = logging.getLogger("monokernel.server")

#: Clients choose the names, so there is a limit to those that are remembered, and to the length of each.
_MOST_NAMES, _LONGEST_NAME = 100, 80
_LONGEST_LINE = 500
#: Lines that may wait for the reader of stderr. Further ones are dropped.
_BACKLOG = 1000


def log_refusal(request: Request, error: ApiError) -> None:
    """One line, whatever the client sent."""
    route = f"{request.method} {request.scope['path'][:80]}"
    client = request.client.host if request.client else "a client"
    verb = "Refused" if error.status < 500 else "Failed"
    line = f"{verb} {route} from {client}: {error.status} {error.message}"[:_LONGEST_LINE]
    LOG.warning("%s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Ours and uvicorn's. A thread writes it, so that a pipe that nobody reads stops no request."""
    handler = _Backlog()
    writer = threading.Thread(target=handler.write, name="monokernel log", daemon=True)
    writer.start()
    for logger in (loggers := [logging.getLogger(name) for name in ("monokernel", "uvicorn")]):
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.add("")
        writer.join(1)


class _Backlog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)

    def emit(self, record: logging.LogRecord) -> None:
        self.add(self.format(record) + "\n")

    def add(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def write(self) -> None:
        """Until an empty line. Not through `sys.stderr`, whose lock the interpreter needs to exit."""
        while data := self._lines.get().encode(errors="backslashreplace"):
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


class UnknownFields:
    """Logs the name of each request field that is ignored, the first time. Threads may share one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in (name[:_LONGEST_NAME] for name in islice(names, _MOST_NAMES)):
                if name not in self._seen and len(self._seen) < _MOST_NAMES:
                    self._seen.add(name)
                    last = " No more are logged." if len(self._seen) == _MOST_NAMES else ""
                    LOG.warning("Ignoring the unknown request field %a.%s", name, last)
