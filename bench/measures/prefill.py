"""Time to first token through the engine: cold, and for a delta after a cached prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

from monokernel.bench.measures.users import Prompts, time_first_token
from monokernel.bench.subject import Subject
from monokernel.runtime.backends.cuda.executor import Executor
from monokernel.runtime.engine import Engine
from monokernel.runtime.scheduler.passes import passes_for


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    return measure_prompts(subject, subject.settings.prompts, subject.settings.deltas, ("wide", "steps"))


def measure_prompts(
    subject: Subject, cold: Sequence[int], deltas: Sequence[int], beside: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """Both are in rising order, and the deltas follow a prompt as long as the last cold one.

    If the device can go wide, each case is also timed with each value of `prefill` in `beside`.
    """
    s = subject.settings
    # The second slot's pages keep the cached prompt from being evicted.
    with subject.engine(2, cold[-1] + deltas[-1] + 1, checked=True) as engine:
        prompts, wide = Prompts(engine.config.vocab), engine._device.capacity.wide

        def times(cached: list[int], length: int) -> list[float]:
            return [
                1e3 * time_first_token(engine, cached + prompts.fresh(length), len(cached))
                for _ in range(1 + s.repeats)
            ]

        def row(cached: list[int], length: int) -> dict[str, Any]:
            warm_up, *runs = times(cached, length)
            found: dict[str, Any] = {"median_ms": median(runs), "runs_ms": runs, "warm_up_ms": warm_up}
            if wide:
                found["wide_from"] = wide.least
                found["wgmma"] = isinstance(device := engine._device, Executor) and bool(
                    device.wide and device.wide.wgmma
                )
                for path in beside:
                    with _forced(engine, path):
                        found[f"{path}_ms"] = median(times(cached, length)[1:])
            return {"prompt": length, "cached": len(cached), **found}

        for length in cold:
            yield row([], length)
        time_first_token(engine, history := prompts.fresh(cold[-1]))
        for length in deltas:
            yield row(history, length)


@contextmanager
def _forced(engine: Engine, path: str) -> Iterator[None]:
    """What `Engine(prefill=path)` sets, on an idle engine. A second one would need the weights again."""
    scheduler = engine._runner._scheduler
    own, scheduler._passes = scheduler._passes, passes_for(replace(engine._device.capacity, prefill=path))
    try:
        yield
    finally:
        scheduler._passes = own
