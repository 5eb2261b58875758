"""Merges the logs of a command's processes into one report."""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

COUNTERS = (
    "warp_instructions",
    "mma_instructions",
    "global_bytes_read",
    "global_sectors_read",
    "global_bytes_written",
    "shared_bank_conflicts",
)


def report_so_far() -> dict[str, Any]:
    """For a command that runs under the emulator, which logs its counts at each launch."""
    return read_report(Path(os.environ["CUDA_EMULATOR_LOG"]))


def read_report(log: Path) -> dict[str, Any]:
    totals = Counter(dict.fromkeys(("launches", *COUNTERS, "leaked_bytes"), 0))
    calls: Counter[str] = Counter()
    kernels: defaultdict[str, Counter[str]] = defaultdict(Counter)
    lines: defaultdict[str, Counter[str]] = defaultdict(Counter)
    faults, stalls = [], []
    for path in sorted(log.glob("*.jsonl")):
        latest = {"driver_calls": {}, "leaked_bytes": 0}  # these are running totals
        for text in path.read_text().split("\n")[:-1]:  # a killed process may leave half a line
            record = json.loads(text)
            if "launch" in record:
                for counter in (totals, kernels[record["launch"]]):
                    counter.update(record["counts"], launches=1)
                for place, counts in record["lines"].items():
                    lines[place].update(counts)
            elif "fault" in record:
                faults.append(record["fault"])
            elif "stall" in record:
                stalls.append(record["stall"])
            else:
                latest = record
        calls.update(latest["driver_calls"])
        totals.update(leaked_bytes=latest["leaked_bytes"])
    busiest_first = dict(sorted(lines.items(), key=lambda item: -item[1]["warp_instructions"]))
    details = {"driver_calls": calls, "kernels": kernels, "faults": faults, "stalls": stalls}
    return {**totals, **details, "lines": busiest_first}
