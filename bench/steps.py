"""Runs and times decode steps on a bare device, with no engine around it."""

from __future__ import annotations

import time

import numpy as np

from monokernel.kernel.tuning import Tuning
from monokernel.limits import MAX_BURST
from monokernel.loader.weights import Weights
from monokernel.runtime.cuda.device import CudaDevice
from monokernel.runtime.device import Capacity, Row, Sampling
from monokernel.runtime.pages import pages_for

#: What Qwen3's model card recommends.
SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, seed=1, stops_at_end=False)


def open_mapped(weights: Weights, tuning: Tuning | None, slots: int, context: int) -> CudaDevice:
    """A device on which every slot has pages for `context` positions and one burst. Its KV is all zeros."""
    pages = pages_for(context + MAX_BURST)
    device = CudaDevice(weights, Capacity(slots, context + MAX_BURST, slots * pages), tuning=tuning)
    for slot in range(slots):
        device.map_pages(slot, 0, range(slot * pages, (slot + 1) * pages))
    return device


def step_seconds(
    device: CudaDevice, rows: int, context: int, steps: int, sampling: Sampling = SAMPLING
) -> float:
    """The median time between tokens in one burst of at least two steps, from position `context` on."""
    burst = device.launch([Row(slot, context, slot + 1, sampling) for slot in range(rows)], steps)
    arrivals = [time.perf_counter() for _ in iter(burst.read, None)]
    return float(np.median(np.diff(arrivals)))
