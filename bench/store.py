"""Result files. A run keeps all its parts in one file, which is whole at every moment."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from monokernel.cache import write_atomically
from monokernel.errors import MonokernelError

#: A part's `rows`, its `status`, and the facts of `Subject.describe` once it got as far as the device.
Result = dict[str, Any]

#: Holds a folder for each card, with a file for each part. Only GPU results may enter.
PUBLISHED = Path(__file__).resolve().parent / "results"
RUN_FILE = "results.json"


def check_run_folder(folder: Path) -> None:
    if folder.resolve().is_relative_to(PUBLISHED):
        raise MonokernelError(
            f"{folder} is for published GPU results. Run into another folder, then use `bench publish`."
        )
    read_run(folder)


def read_run(folder: Path) -> dict[str, Result]:
    """Each part's result, or nothing if no run has used this folder."""
    path = folder / RUN_FILE
    return read_results(path) if path.exists() else {}


def read_results(path: Path) -> dict[str, Result]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or not all(
        isinstance(r, dict) and "status" in r and isinstance(r.get("rows"), list) for r in results.values()
    ):
        raise MonokernelError(f"{path} does not hold benchmark results. Move it, or choose another folder.")
    return results


def write_results(path: Path, results: dict[str, Result]) -> None:
    write_atomically(path, (json.dumps(_rounded(results), indent=1) + "\n").encode())


def save(folder: Path, part: str, result: Result) -> None:
    write_results(folder / RUN_FILE, read_run(folder) | {part: result})


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
