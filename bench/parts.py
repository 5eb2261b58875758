"""Runs one part in this process, saving each row as it is measured."""

from __future__ import annotations

import gzip
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from monokernel.bench import compare, decode, prefill, probe, trace, tune
from monokernel.bench.settings import Settings
from monokernel.bench.store import Result, save
from monokernel.bench.subject import Skipped, Subject
from monokernel.cache import write_atomically
from monokernel.errors import MonokernelError

PERFETTO_FILE = "trace.perfetto.json.gz"

Rows = Iterator[dict[str, Any]]


def run_part(part: str, settings: Settings, folder: Path) -> None:
    """A part that cannot run is saved as skipped. One that fails is saved as such, and raises."""
    measures: dict[str, Callable[[Subject], Rows]] = {
        "probe": probe.measure,
        "decode": decode.measure,
        "prefill": prefill.measure,
        "trace": lambda subject: _trace(subject, folder),
        "compare": compare.measure,
        "tune": _tune,
    }
    began = time.monotonic()
    with closing(Subject(settings)) as subject:
        result: Result = {"status": "unfinished", "date": time.strftime("%Y-%m-%d", time.gmtime())}
        result |= subject.describe() | {"rows": []}
        try:
            for row in measures[part](subject):
                result["rows"].append(row | {"clocks": subject.clocks()})
                save(folder, part, result)
            result["status"] = "ok"
        except Skipped as reason:
            result["status"] = f"skipped: {reason}"
        except MonokernelError as error:
            result["status"] = f"failed: {error}"
            raise
        finally:
            save(folder, part, result | {"seconds": round(time.monotonic() - began, 1)})


def _trace(subject: Subject, folder: Path) -> Rows:
    settings = subject.settings
    tuning, context = settings.tuning_for(subject.gpu.arch), settings.contexts[0]
    for batch in sorted({1, settings.users}):
        timeline = trace.measure(subject.model.weights, tuning, batch, context)
        yield {"batch": batch, "context": context, "stages": timeline.table()}
        if batch == 1:
            write_atomically(
                folder / PERFETTO_FILE, gzip.compress(json.dumps(timeline.perfetto()).encode(), 3)
            )


def _tune(subject: Subject) -> Rows:
    if subject.tuning is None:
        raise Skipped("it measures the CUDA kernel, and the device is cpu")
    yield from tune.search(subject.model.weights, subject.settings.tune_seconds)
