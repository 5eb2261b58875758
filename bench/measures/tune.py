"""Searches the kernel's choices for the fastest that is right, and stores it for `Engine`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.bench.measures.steps import map_windows, open_mapped, step_seconds
from monokernel.bench.subject import Subject
from monokernel.errors import MonokernelError
from monokernel.jit.compiler import compile_plans
from monokernel.jit.plan import Plan
from monokernel.jit.tuned import store_tuned
from monokernel.jit.tuning import SPLITS, WARP_COUNTS, Tuning
from monokernel.limits import MAX_BURST
from monokernel.loader.models.weights import Weights
from monokernel.runtime.backends.choose import cpu_weight_bytes
from monokernel.runtime.backends.interface import Capacity, Device, Row
from monokernel.runtime.backends.reference.device import ReferenceDevice
from monokernel.runtime.scheduler.pages import pages_for

#: The values to try, most promising knob first.
_VALUES: dict[str, Sequence[Any]] = {
    "tagged": (False, True),
    "lend_registers": (False, True),
    "kv_prefetch": (0, 1, 2),
    "weights_ahead": (0, 4, 8),
    "copies": (1, 2, 4),
    "depth": (2, 3, 4),
    "split": SPLITS,
    "warps": WARP_COUNTS,
    "chunk_bytes": (4096, 6144, 8192),
    "poll_pause": (0, 200, 500),
    "pass_tiles": (2, 4, 6, 8),
    "shared_kib": (163, 195, 227),
    "decode_early": (False, True),
    "merge_late": (False, True),
}
#: The check's steps. They use both builds and a lone row, and cross the end of a split of any size. The KV
#: between them is zero on both devices.
_END = max(SPLITS)
_CHECKED = (range(16), range(_END - 8, _END + 8), range(_END + 8, _END + 15), range(_END + 15, _END + 16))
#: Of the relative L2 error in the logits. With experts, any rounding may flip a near tie between two.
_TOLERANCE, _ROUTED_TOLERANCE = 1e-2, 1e-1
#: A smaller gain is noise.
_WORTH_KEEPING = 0.995

#: A knob and its new value.
Change = tuple[str, Any]


@dataclass(frozen=True, slots=True)
class Trial:
    tuning: Tuning
    #: By case, unless it was rejected.
    step_us: dict[str, float]
    rejected: str | None = None
    #: It was rejected for what it did on the card, and not because it does not fit.
    faulty: bool = False

    def beats(self, other: Trial) -> bool:
        return not self.rejected and self.score < _WORTH_KEEPING * other.score

    @property
    def score(self) -> float:
        return geometric_mean(self.step_us.values())


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    """One row for each trial. Each that is `kept` is stored at once, so a later fault cannot lose it."""
    settings, gpu, weights, start = subject.settings, subject.gpu, subject.model.weights, subject.plan()
    deadline = time.monotonic() + settings.tune_seconds
    first, last = settings.contexts[0], settings.contexts[-1]
    cases = dict.fromkeys((n, at) for at in (first, last) for n in (1, settings.users))
    steps = min(max(settings.steps, 2), MAX_BURST)
    reference = _reference_logits(weights)
    tolerance = _ROUTED_TOLERANCE if start.experts else _TOLERANCE
    checked_by = "start" if reference is None else "reference"
    #: The first logits that passed in each order of summation, the starting tuning's first.
    passed: dict[tuple[int, ...], NDArray[np.float32]] = {}

    def attempt(tuning: Tuning) -> Trial:
        opened = False
        try:
            with closing(
                open_mapped(weights, tuning, settings.users, max(last, _CHECKED[-1].stop))
            ) as device:
                opened = True
                logits = _logits(device, weights.config.vocab)
                # One position may magnify f16's rounding, so the reference judges all of them at once.
                if reference is not None:
                    _check(logits.ravel(), reference.ravel(), tolerance, "reference")
                _check(logits, next(iter(passed.values()), logits), tolerance, "starting tuning")
                if not np.array_equal(logits, passed.setdefault(tuning.summation_order, logits)):
                    raise MonokernelError(
                        "Its bits differ from those of a tuning that sums in the same order."
                    )
                times = {f"{n}x{at}": 1e6 * step_seconds(device, n, at, steps) for n, at in cases}
                return Trial(tuning, times)
        except MonokernelError as problem:
            return Trial(tuning, {}, str(problem), faulty=opened)

    def attempt_all(tunings: Sequence[Tuning]) -> Iterator[Trial]:
        """As many as time allows. Nothing compiles while a trial is timed."""
        together = max((os.cpu_count() or 1) // 2, 1)
        plans = possible_plans(start, tunings)
        for index, plan in enumerate(plans):
            if time.monotonic() > deadline:
                return
            if index % together == 0:
                with suppress(MonokernelError):  # The trial itself reports it.
                    compile_plans(plans[index : index + together])
            yield attempt(plan.tuning)

    base = attempt(start.tuning)
    if base.rejected:
        raise MonokernelError(f"The starting tuning fails. {base.rejected} Run `monokernel doctor`.")
    for trial, kept in search(base, attempt_all, settings.knobs):
        if kept:
            store_tuned(weights, gpu.name, gpu.sms, trial.tuning)
        before = asdict(start.tuning)
        change = ",".join(f"{k}={v:d}" for k, v in asdict(trial.tuning).items() if v != before[k])
        outcome = (
            {"rejected": trial.rejected, "faulty": trial.faulty}
            if trial.rejected
            else {"step_us": trial.step_us}
        )
        yield {"change": change or "none", **outcome, "kept": kept, "checked_by": checked_by}


def search(
    best: Trial,
    attempt_all: Callable[[Sequence[Tuning]], Iterator[Trial]],
    only: Sequence[str] = (),
) -> Iterator[tuple[Trial, bool]]:
    """Each trial, and whether it is the best so far.

    A round tries every single change to the best, then those that gained, piled up in order of gain. Neither
    list depends on its own results, so each can compile in parallel.
    """
    yield best, True
    tried, base = {best.tuning}, None
    while best is not base:
        base = best
        singles = single_changes(base.tuning, only)
        gains = []
        for trial in attempt_all([tuning for tuning in singles if tuning not in tried]):
            tried.add(trial.tuning)
            gains += [trial] * trial.beats(base)
            best = trial if trial.beats(best) else best
            yield trial, best is trial

        piles, knobs = [base.tuning], set()
        for trial in sorted(gains, key=lambda trial: trial.score):
            knob, value = singles[trial.tuning]
            if knob not in knobs:
                knobs.add(knob)
                piles.append(replace(piles[-1], **{knob: value}))
        for trial in attempt_all([tuning for tuning in piles if tuning not in tried]):
            tried.add(trial.tuning)
            best = trial if trial.beats(best) else best
            yield trial, best is trial


def single_changes(tuning: Tuning, only: Sequence[str] = ()) -> dict[Tuning, Change]:
    """The tunings that a round tries first. `only` names the knobs to change, if not all."""
    return {
        replace(tuning, **{knob: value}): (knob, value)
        for knob, values in _VALUES.items()
        if not only or knob in only
        for value in values
    }


def possible_plans(plan: Plan, tunings: Iterable[Tuning]) -> list[Plan]:
    plans = (replace(plan, tuning=tuning) for tuning in tunings)
    return [each for each in plans if each.can_lend_registers or not each.tuning.lend_registers]


def _check(logits: NDArray[np.float32], expected: NDArray[np.float32], tolerance: float, source: str) -> None:
    error = np.max(np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    if not error < tolerance:
        raise MonokernelError(f"Its logits differ from the {source}'s by {error:.1e}.")


def _reference_logits(weights: Weights) -> NDArray[np.float32] | None:
    """None if the model in float32 would take over half of the host's memory."""
    if 2 * cpu_weight_bytes(weights) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return None
    length = _CHECKED[-1].stop
    with closing(ReferenceDevice(weights, Capacity(1, length, pages_for(length)))) as device:
        device.map_pages(0, 0, range(pages_for(length)))
        if device.capacity.window:
            map_windows(device, 0, pages_for(length))
        return _logits(device, weights.config.vocab)


def _logits(device: Device, vocab: int) -> NDArray[np.float32]:
    steps = ([Row(0, position, (3 * position + 1) % vocab) for position in step] for step in _CHECKED)
    return np.concatenate([device.score(rows) for rows in steps])
