"""Where the time of a start goes. `bench start` reads the marks from the file that `VARIABLE` names."""

from __future__ import annotations

import os
import time
from contextlib import suppress

VARIABLE = "MONOKERNEL_PHASES"


def spent_on(phase: str) -> None:
    """The time since the last mark went to `phase`. The clock is the same in every process."""
    if path := os.environ.get(VARIABLE):
        with suppress(OSError), open(path, "a", encoding="utf-8") as marks:
            print(time.monotonic(), phase, file=marks)
