"""The project's speed targets, set against one card's results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monokernel.bench.markdown import table
from monokernel.bench.store import Result

MODEL = "synthetic:qwen3-1.7b"


def render_targets(results: Mapping[str, Result]) -> str | None:
    """None unless some figure was measured on a GPU, for the model that the targets are for."""

    def find(part: str, key: str, **wanted: Any) -> Mapping[str, Any]:
        result = results.get(part, {})
        counts = (result.get("model"), result.get("measured_on")) == (MODEL, "gpu")
        rows = [row for row in result["rows"] if key in row] if counts else []
        defaults = {"shared": 0, "cached": 0, "kv_type": "f16"}
        return next((row for row in rows if wanted.items() <= (defaults | row).items()), {})

    one, ten, shared = (
        find(
            "decode",
            "p99_us",
            batch=n,
            context=at,
            shared=common,
            kv_type="f16",
            sampling="sampled",
            launch="burst",
        )
        for n, at, common in ((1, 256, 0), (10, 256, 0), (10, 4096, 3072))
    )
    peer = find("compare", "peer_us", case="decode", batch=1, context=256)
    speedup = peer["peer_us"] / peer["ours_us"] if peer and peer["peer"].get("gpu_info") else None
    spread = max((row["p99_us"] / row["median_us"] for row in (one, ten, shared) if row), default=None)
    prefill = find("prefill", "median_ms", prompt=3072, cached=0).get("median_ms")
    figures = [
        ("One user, a token", one.get("mean_us"), 700, 450, "{:,.0f} µs"),
        ("One user, speed over llama.cpp's", speedup, 2, 3, "{:.2f}×"),
        ("Ten users, a step", ten.get("mean_us"), 1050, 650, "{:,.0f} µs"),
        ("Ten users at 4,096 with 3,072 shared, a step", shared.get("mean_us"), 1800, 1150, "{:,.0f} µs"),
        ("p99 over median, the worst of those cases", spread, 1.3, 1.1, "{:.2f}"),
        ("Prefill of 3,072 tokens", prefill, 200, 100, "{:,.0f} ms"),
    ]
    if all(measured is None for _, measured, *_ in figures):
        return None
    lines = (
        [
            name,
            "" if x is None else style.format(x),
            style.format(target),
            style.format(goal),
            _verdict(x, target, goal),
        ]
        for name, x, target, goal, style in figures
    )
    return (
        "### Targets\n\nThey are set for Qwen3-1.7B in Q4_0 on an H100, with sampling on, f16 KV and a "
        "context of 256 unless another is given. Steps are means.\n\n"
        f"{table(['Case', 'Measured', 'Target', 'Goal', 'Outcome'], lines)}\n"
    )


def _verdict(measured: float | None, target: float, goal: float) -> str:
    if measured is None:
        return "not measured"
    progress = (measured - target) / (goal - target)
    return "goal met" if progress >= 1 else "target met" if progress >= 0 else "missed"
