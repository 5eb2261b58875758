"""Where a step's time goes, from time stamps that every warp leaves in every stage."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.bench.measures.steps import decode_rows, open_mapped
from monokernel.bench.subject import Subject
from monokernel.cache import write_atomically
from monokernel.jit.structs import Moment, Stage
from monokernel.limits import PREFILL_CHUNK
from monokernel.runtime.backends.interface import Row, Span

PERFETTO_FILE = "trace.perfetto.json.gz"


def _name(stage: Stage) -> str:
    return stage.name.removeprefix("STAGE_").lower()


@dataclass(frozen=True, slots=True)
class Timeline:
    #: Microseconds since the first stamp, as [block, layer, stage, moment, warp]. NaN for no stamp.
    times: NDArray[np.float64]

    @classmethod
    def from_stamps(cls, stamps: NDArray[Any]) -> Timeline:
        ns, stamped = stamps["ns"], stamps["ns"] != 0
        elapsed = np.where(stamped, (ns - ns[stamped][0]).astype(np.int32), np.nan)  # The 32 bits may wrap.
        return cls((elapsed - np.nanmin(elapsed)) / 1000)

    def table(self) -> list[dict[str, Any]]:
        """Splits the step along its slowest path, as the mean microseconds that each stage adds to it.

        A stage *waits* from the end of the stage before until its last warp has its input, *works* until the
        last warp has its sums (weights that are late count here), and *finishes* until its results are sent.
        """
        latest = np.fmax.reduce(self.times, axis=(0, 4))
        order = [(layer, Stage(s)) for layer in range(len(latest)) for s in range(Stage.STAGE_HEAD)]
        spans: dict[Stage, list[NDArray[np.float64]]] = {stage: [] for stage in Stage}
        now = 0.0
        for layer, stage in [*order, (0, Stage.STAGE_HEAD), (0, Stage.STAGE_SAMPLE)]:
            received, computed, end = latest[layer, stage, Moment.RECEIVED :]
            marks = np.fmax.accumulate([now, received, end if np.isnan(computed) else computed, end])
            spans[stage].append(np.diff(marks))
            now = marks[-1]
        return [
            {
                "stage": _name(stage),
                **dict(zip(("wait_us", "work_us", "finish_us"), np.mean(s, axis=0).tolist(), strict=True)),
                "per_step_us": float(np.sum(s)),
            }
            for stage, s in spans.items()
            if stage != Stage.STAGE_ROUTER or np.sum(s)
        ]

    def perfetto(self) -> dict[str, Any]:
        """Chrome's trace format, with a track for each block."""
        events = []
        latest = np.fmax.reduce(self.times, axis=4)
        for block, layer, stage in np.argwhere(~np.isnan(latest[..., Moment.END])).tolist():
            marks = np.fmax.accumulate(latest[block, layer, stage])
            begin, received, end = marks[[Moment.BEGIN, Moment.RECEIVED, Moment.END]].tolist()
            for kind, first, last in (("wait", begin, received), ("work", received, end)):
                span = {"ts": round(first, 3), "dur": round(last - first, 3), "args": {"layer": layer}}
                events.append(
                    {"name": f"{_name(Stage(stage))} {kind}", "ph": "X", "pid": 0, "tid": block, **span}
                )
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def measure(subject: Subject, folder: Path) -> Iterator[dict[str, Any]]:
    """The steps of the decode targets, and a short prompt's. The first is also saved for Perfetto."""
    s, tuning = subject.settings, replace(subject.plan().tuning, trace=True)
    first, last, middle = s.contexts[0], s.contexts[-1], s.prompts[-1] // 2
    cases: list[tuple[dict[str, int], list[Row] | Span]] = [
        *(({"batch": n, "context": first}, decode_rows(n, first)) for n in sorted({1, s.users})),
        ({"batch": s.users, "context": last, "shared": s.shared}, decode_rows(s.users, last)),
        ({"prefill": PREFILL_CHUNK, "context": middle}, Span(0, middle, range(PREFILL_CHUNK))),
    ]
    for index, (label, work) in enumerate(cases):
        shape = (label.get("batch", 1), label["context"], label.get("shared", 0))
        with closing(open_mapped(subject.model.weights, tuning, *shape)) as device:
            for _ in range(2):  # The first launch warms up. Only the last step's stamps remain.
                burst = (
                    device.prefill([work]) if isinstance(work, Span) else device.decode(work, min(s.steps, 8))
                )
                list(iter(burst.read, None))
            timeline = Timeline.from_stamps(device.read_trace())
        yield label | {"stages": timeline.table()}
        if index == 0:
            events = json.dumps(timeline.perfetto()).encode()
            write_atomically(folder / PERFETTO_FILE, gzip.compress(events, 3))
