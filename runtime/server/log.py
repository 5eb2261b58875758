"""The server's log."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable
from itertools import islice

LOG = logging.getLogger("monokernel.server")

#: Clients choose the names, so there is a limit to those that are remembered, and to the length of each.
_MOST_NAMES, _LONGEST_NAME = 100, 80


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
