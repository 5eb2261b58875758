"""Tries the kernel's choices one at a time, and keeps each that is both right and faster."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.bench.steps import open_mapped, step_seconds
from monokernel.errors import MonokernelError
from monokernel.kernel.compiler import compile_plans
from monokernel.kernel.plan import Plan
from monokernel.kernel.tuning import Tuning
from monokernel.loader.weights import Weights
from monokernel.runtime.cuda.device import CudaDevice
from monokernel.runtime.device import Row

#: Most promising first. A choice that a card or the other choices rule out is passed over.
CHOICES: dict[str, tuple[int, ...]] = {
    "tagged": (False, True),
    "bulk_feed": (False, True),
    "depth": (2, 3, 4),
    "chunk_bytes": (4096, 6144, 8192, 12288),
    "scout_rows": (1, 2, 17),
    "short_split": (16, 32, 64),
    "long_split": (32, 64, 128),
    "kv_ahead": (0, 32, 64),
    "shared_kib": (163, 195, 227),
}
#: Rows and context of the steps that are timed. Their geometric mean is the score.
CASES = ((1, 256), (1, 2048), (10, 256))
_TOLERANCE = 1e-2
#: A smaller gain is noise.
_WORTH_KEEPING = 0.997


def search(weights: Weights, budget_seconds: float, steps: int = 32) -> list[dict[str, Any]]:
    """One row for each trial, starting with the card's default. The last row that is `kept` is the winner."""
    deadline = time.monotonic() + budget_seconds
    with closing(_open(weights, None)) as device:
        plan, expected, best = device.plan, _logits(device), _time(device, steps)
    trials = [{"change": "default", "tuning": asdict(plan.tuning), "step_us": best, "kept": True}]
    for knob, values in CHOICES.items():
        candidates = list(_variants(plan, knob, values))
        if time.monotonic() < deadline and (os.cpu_count() or 1) > 2:
            with suppress(MonokernelError):  # The trial itself reports it.
                compile_plans(candidates)
        for candidate in candidates:
            if time.monotonic() > deadline:
                return trials
            trial = _try(weights, candidate.tuning, expected, steps)
            kept = "step_us" in trial and _score(trial["step_us"]) < _WORTH_KEEPING * _score(best)
            trials.append({"change": f"{knob}={getattr(candidate.tuning, knob)}", **trial, "kept": kept})
            if kept:
                plan, best = candidate, trial["step_us"]
    return trials


def _variants(plan: Plan, knob: str, values: tuple[Any, ...]) -> Iterator[Plan]:
    for value in values:
        with suppress(MonokernelError):
            tuning = replace(plan.tuning, **{knob: value})
            if tuning != plan.tuning and (plan.arch >= 90 or not tuning.bulk_feed):
                yield replace(plan, tuning=tuning)


def _try(weights: Weights, tuning: Tuning, expected: NDArray[np.float32], steps: int) -> dict[str, Any]:
    try:
        with closing(_open(weights, tuning)) as device:
            error = np.linalg.norm(_logits(device) - expected, axis=1) / np.linalg.norm(expected, axis=1)
            if not error.max() < _TOLERANCE:
                raise MonokernelError(f"Its logits differ from the default's by {error.max():.1e}.")
            return {"tuning": asdict(tuning), "step_us": _time(device, steps)}
    except MonokernelError as error:
        return {"tuning": asdict(tuning), "rejected": str(error)}


def _open(weights: Weights, tuning: Tuning | None) -> CudaDevice:
    return open_mapped(weights, tuning, max(rows for rows, _ in CASES), max(context for _, context in CASES))


def _logits(device: CudaDevice) -> NDArray[np.float32]:
    """Of a prompt that crosses a page, through both builds."""
    chunks = (range(16), range(16, 32), range(32, 40))
    return np.concatenate([device.logits([Row(0, p, 3 * p + 1) for p in chunk]) for chunk in chunks])


def _time(device: CudaDevice, steps: int) -> dict[str, float]:
    return {f"{rows}x{context}": 1e6 * step_seconds(device, rows, context, steps) for rows, context in CASES}


def _score(step_us: dict[str, float]) -> float:
    return float(np.exp(np.mean(np.log(list(step_us.values())))))
