"""Where a step's time goes, from time stamps that every warp leaves in every stage."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.bench.steps import open_mapped, step_seconds
from monokernel.kernel.structs import Moment, Stage
from monokernel.kernel.tuning import Tuning, default_tuning
from monokernel.loader.weights import Weights
from monokernel.runtime.cuda.driver import Gpu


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


def measure(weights: Weights, tuning: Tuning | None, rows: int, context: int) -> Timeline:
    """The last step of a short burst. The stamps themselves slow it a little."""
    with closing(Gpu()) as gpu:
        tuning = replace(tuning or default_tuning(gpu.arch), trace=True)
    with closing(open_mapped(weights, tuning, rows, context)) as device:
        step_seconds(device, rows, context, steps=8)
        return Timeline.from_stamps(device.read_trace())
