"""Reads a projection's input as the kernel's blocks hand it over (csrc/common/handover.cuh)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.limits import MAX_ROWS

#: kPrescale, in csrc/common/packet.cuh.
_PRESCALE = 16


def unpack(packets: NDArray[Any], rows: int, cols: int) -> NDArray[np.float32]:
    """From [group of 32 inputs][row][input]. No packet may be huge."""
    halves = packets.view(np.float16).reshape(-1, MAX_ROWS, 32).swapaxes(0, 1).reshape(MAX_ROWS, -1)
    return np.asarray(halves[:rows, :cols].astype(np.float32) / _PRESCALE)
