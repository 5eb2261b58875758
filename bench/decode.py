"""Token-to-token time through the engine, by batch and context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.bench.users import GREEDY, SAMPLED, Users
from monokernel.kernel.plan import matrices_of
from monokernel.limits import MAX_BURST
from monokernel.loader.weights import Weights
from monokernel.runtime.engine import Engine


@dataclass(frozen=True, slots=True)
class Cell:
    batch: int
    context: int
    #: The most steps in one launch.
    burst: int
    #: The timed steps evaluate the positions from `first` on.
    first: int
    steps: int
    greedy: bool = False


def cells(settings: Settings) -> Iterator[Cell]:
    """The headline batches first, and within a batch in an order that lets the same users carry on."""
    for batch in sorted(settings.batches, key=lambda batch: (batch != 1, batch != settings.users, batch)):
        for context in settings.contexts:
            headline = context == settings.contexts[0]
            steps = settings.steps * (2 if headline else 1)
            yield Cell(batch, context, MAX_BURST, context, steps)
            # Where starting again is dear, single steps follow the bursts, once the last burst is over.
            again = headline or batch == 1
            yield Cell(batch, context, 1, context if again else context + steps + MAX_BURST, steps)
            if batch == 1:
                yield Cell(batch, context, MAX_BURST, context, steps, greedy=True)


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    settings = subject.settings
    plan = list(cells(settings))
    # With a burst to spare, no launch in a timed window is cut short by the end of the context.
    context = max(cell.first + cell.steps for cell in plan) + MAX_BURST
    with subject.engine(max(settings.batches), context) as engine:
        with closing(Users(engine, 1, 1)) as warm_up:
            warm_up.advance_to(2 * settings.steps)
        users, batch = None, 0
        for cell in plan:
            if users and (cell.batch != batch or batch == 1 or users.position + MAX_BURST > cell.first):
                users.close()
                users = None
            _limit_bursts(engine, cell.burst)
            users = users or Users(engine, cell.batch, cell.first, GREEDY if cell.greedy else SAMPLED)
            batch = cell.batch
            users.advance_to(cell.first)
            yield _summarise(cell, users.time(cell.steps), subject.model.outline)


def step_bytes(weights: Weights, batch: int, position: float) -> int:
    """The least that a step must read: each matrix as the file has it, and each user's f16 KV."""
    config = weights.config
    kv_per_position = config.n_layers * config.n_kv_heads * config.head_dim * 2 * 2
    return sum(m.data.size for m in matrices_of(weights)) + round(batch * position * kv_per_position)


def _limit_bursts(engine: Engine, steps: int) -> None:
    """What `Engine(burst=steps)` sets. A second engine would have to build all the KV again."""
    engine._runner._scheduler._max_burst = steps


def _summarise(cell: Cell, seconds: NDArray[np.float64], weights: Weights) -> dict[str, Any]:
    last = cell.first + cell.steps - 1
    return {
        "batch": cell.batch,
        "context": cell.context,
        "sampling": "greedy" if cell.greedy else "sampled",
        "launch": "burst" if cell.burst > 1 else "step",
        "positions": [cell.first, last],
        "median_us": 1e6 * float(np.median(seconds)),
        "mean_us": 1e6 * float(np.mean(seconds)),
        "p99_us": 1e6 * float(np.percentile(seconds, 99)),
        "step_bytes": step_bytes(weights, cell.batch, (cell.first + last) / 2),
    }
