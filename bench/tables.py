"""Results as Markdown, for the terminal and the docs alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from monokernel.bench.store import Result

Rows = Sequence[Mapping[str, Any]]

_NOT_A_GPU = {
    "emulator": "**Run on the emulator: these are not GPU times.**",
    "cpu": "**Run on the cpu reference device: these are not GPU times.**",
}
_PROBES = {
    "read": "Reading memory",
    "launch": "Cooperative launch, until its first word reaches the host",
    "host_round_trip": "Host to a running kernel and back",
    "barrier": "Empty grid barrier",
    "barrier_streaming": "Empty grid barrier, under a read stream",
    "hand_over": "Tagged hand-over of one row",
    "hand_over_streaming": "Tagged hand-over of one row, under a read stream",
}


def render(part: str, results: Mapping[str, Result]) -> str:
    """One part's section. `decode` takes the bandwidth from the `probe` of the same card."""
    result = results[part]
    probe = results.get("probe", {})
    probes = probe["rows"] if probe and probe.get("card") == result.get("card") else []
    bandwidth = next((row["gb_per_s"] for row in probes if row["probe"] == "read"), None)
    bodies: dict[str, Callable[[Rows], Iterable[str]]] = {
        "doctor": lambda rows: ["\n".join(f"    {row['line']}" for row in rows)],
        "probe": _probe,
        "decode": lambda rows: _decode(rows, bandwidth),
        "prefill": _prefill,
        "trace": _trace,
        "compare": lambda rows: _compare(rows, result["measured_on"]),
        "tune": _tune,
    }
    blocks = [f"### {part}"]
    if result["status"] != "ok":
        blocks.append(f"Status: {result['status'].rstrip('.')}.")
    if result["rows"]:
        blocks += [*_conditions(result), *bodies[part](result["rows"])]
    return "\n\n".join(blocks) + "\n"


def _conditions(result: Result) -> Iterable[str]:
    if "measured_on" not in result:
        return
    if result["measured_on"] != "gpu":
        yield _NOT_A_GPU[result["measured_on"]]
    facts = [result["card"]]
    for key, name in (("sm_mhz", "SM"), ("memory_mhz", "memory")):
        if seen := [row["clocks"][key] for row in result["rows"] if key in row["clocks"]]:
            facts.append(f"{name} {' to '.join(f'{mhz:,}' for mhz in sorted({min(seen), max(seen)}))} MHz")
    if "cuda" in result:
        facts += [f"driver {result['driver'] or 'unknown'}", f"NVRTC {result['nvrtc']}"]
    facts += [f"commit {result['commit'] or 'unknown'}", result["date"]]
    yield f"{', '.join(facts)}. Model: `{result['model']}`{' (random weights)' * result['synthetic']}."


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell).replace("|", "/") for cell in line] for line in lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _probe(rows: Rows) -> Iterable[str]:
    def figure(row: Mapping[str, Any], key: str, style: str) -> str:
        return format(row[key], style) if key in row else ""

    lines = (
        [_PROBES[row["probe"]], figure(row, "us", ",.2f"), figure(row, "gb_per_s", ",.0f")] for row in rows
    )
    yield _table(["Probe", "µs", "GB/s"], lines)


def _decode(rows: Rows, bandwidth: float | None) -> Iterable[str]:
    def times(row: Mapping[str, Any]) -> str:
        return " / ".join(f"{row[key]:,.0f}" for key in ("median_us", "mean_us", "p99_us"))

    def rate(row: Mapping[str, Any]) -> str:
        gb_per_s = row["step_bytes"] / row["mean_us"] / 1e3
        share = f"{gb_per_s / bandwidth:.0%}" if bandwidth else f"{gb_per_s:,.0f} GB/s"
        return f"{row['batch'] * 1e6 / row['mean_us']:,.0f} ({share})"

    moved = "share of the probed bandwidth" if bandwidth else "bytes moved"
    contexts = sorted({row["context"] for row in rows})
    for caption, launch, show in (
        ("Microseconds a step in bursts, as median / mean / p99:", "burst", times),
        ("The same at one launch per step:", "step", times),
        (f"Tokens a second over all users, in bursts ({moved}):", "burst", rate),
    ):
        lines: dict[tuple[int, bool], dict[int, str]] = {}
        for row in rows:
            if row["launch"] == launch:
                lines.setdefault((row["batch"], row["sampling"] == "greedy"), {})[row["context"]] = show(row)
        yield caption
        yield _table(
            ["Users", *(f"Context {context:,}" for context in contexts)],
            (
                [f"{batch}{', greedy' * greedy}", *(cells.get(context, "") for context in contexts)]
                for (batch, greedy), cells in sorted(lines.items())
            ),
        )


def _prefill(rows: Rows) -> Iterable[str]:
    yield _table(
        ["Prompt tokens", "First token, ms", "Tokens a second"],
        (
            [f"{r['prompt']:,}", f"{r['median_ms']:,.1f}", f"{1e3 * r['prompt'] / r['median_ms']:,.0f}"]
            for r in rows
        ),
    )


def _trace(rows: Rows) -> Iterable[str]:
    keys = ("wait_us", "work_us", "finish_us", "per_step_us")
    for row in rows:
        lines = [[stage["stage"], *(f"{stage[key]:,.2f}" for key in keys)] for stage in row["stages"]]
        total = sum(stage["per_step_us"] for stage in row["stages"])
        yield f"Batch {row['batch']} at context {row['context']:,}, in microseconds:"
        yield _table(
            ["Stage", "Wait", "Work", "Finish", "In a step"], [*lines, ["all", "", "", "", f"{total:,.2f}"]]
        )


def _compare(rows: Rows, measured_on: str) -> Iterable[str]:
    lines, problems = [], []
    for row in rows:
        if row["case"] == "decode":
            case, unit, scale = f"Decode step, batch {row['batch']}, context {row['context']:,}", "µs", 1
        else:
            case, unit, scale = f"Prefill of {row['prompt']:,} tokens", "ms", 1000
        if "problem" in row:
            problems.append(f"{case} was not compared: {row['problem']}")
            continue
        times = (f"{row[key] / scale:,.0f} {unit}" for key in ("ours_us", "peer_us"))
        fair = measured_on == "gpu" and row["peer"].get("gpu_info")
        ratio = f"{row['peer_us'] / row['ours_us']:.2f}×" if fair else "not both on a GPU"
        lines.append([case, *times, "on" if row["flash_attention"] else "off", ratio])
    if lines:
        yield _table(["Case", "monokernel", "llama.cpp", "Its flash attention", "Our speed over its"], lines)
    if peer := rows[-1]["peer"]:
        yield (
            f"llama.cpp {peer['build_commit']} ({peer['backends']}) ran on {peer['gpu_info'] or 'the CPU'}. "
            "Its times leave out sampling, and ours include it."
        )
    yield from problems


def _tune(rows: Rows) -> Iterable[str]:
    cases = list(rows[0]["step_us"])
    yield "Microseconds a step, as batch x context. Each change is made to the last line that was kept."
    yield _table(
        ["Change", *cases, "Outcome"],
        (
            [
                row["change"],
                *(f"{row['step_us'][case]:,.0f}" if "step_us" in row else "" for case in cases),
                " ".join(row.get("rejected", "kept" * row["kept"]).split())[:100],
            ]
            for row in rows
        ),
    )
