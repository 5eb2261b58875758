"""Time to first token through the engine."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import Any

from monokernel.bench.subject import Subject
from monokernel.bench.users import first_token_seconds


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    settings = subject.settings
    with subject.engine(1, max(settings.prompts) + 1) as engine:
        for length in settings.prompts:
            warm_up, *runs = (
                1e3 * first_token_seconds(engine, length, n) for n in range(1 + settings.repeats)
            )
            yield {"prompt": length, "median_ms": median(runs), "runs_ms": runs, "warm_up_ms": warm_up}
