"""Runs each part in a process of its own, so that a hang or a crash loses nothing else."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from monokernel.bench.settings import Settings
from monokernel.bench.store import Result, read_run, save
from monokernel.bench.subject import ROOT, model_name
from monokernel.loader.synthetic.shapes import PREFIX, Synthetic
from monokernel.progress import notice


def run_all(
    parts: Sequence[str], each_model: Sequence[Settings], folder: Path, part_limit: int, total_limit: int
) -> Iterator[tuple[str, Result]]:
    """Yields each part's result as it ends. Limits are seconds; `tune` gets its budget on top of its own."""
    deadline = time.monotonic() + total_limit

    def left() -> float:
        return max(round(deadline - time.monotonic(), 1), 0)

    for settings in each_model:
        with TemporaryDirectory(prefix="monokernel-") as scratch:
            prepared = settings
            for index, part in enumerate(parts):
                # A new winner needs builds of its own.
                if left() and (index == 0 or (parts[index - 1] == "tune" and settings.tuning is None)):
                    prepared = _prepare(parts[index:], settings, Path(scratch), left())
                if limit := min(part_limit + settings.tune_seconds * (part == "tune"), left()):
                    result = run_apart(part, prepared, folder, limit)
                else:
                    status = f"failed: the run's {total_limit} s were over before it began"
                    save(folder, part, result := _empty(settings) | {"status": status, "seconds": 0.0})
                yield part, result


def run_apart(
    part: str,
    settings: Settings,
    folder: Path,
    limit: float,
    output: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Result:
    """Run one part in a new process, and save how it ended."""
    began = time.monotonic()
    save(folder, part, _empty(settings))
    if part == "doctor":
        result, problem = _doctor(limit)
    else:
        arguments = ["monokernel.bench.worker", part, str(folder), settings.to_json()]
        problem = run_command([sys.executable, "-m", *arguments], limit, output, environment)
        result = read_run(folder)[part]
    if problem and not result["status"].startswith("failed"):
        result["status"] = f"failed: {problem}"
    result["seconds"] = round(time.monotonic() - began, 1)
    save(folder, part, result)
    return result


def run_module(arguments: Sequence[str], limit: float, output: IO[bytes] | None = None) -> str | None:
    return run_command([sys.executable, "-m", *arguments], limit, output)


def run_command(
    command: Sequence[str],
    limit: float,
    output: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> str | None:
    """Say what went wrong, if anything did. Whatever the command started ends with it."""
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**os.environ, "PYTHONPATH": search, **(environment or {})},
        process_group=0,
    )
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"it was stopped at its limit of {limit:g} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # The driver holds a process until its kernel has ended.
            process.wait(10)
    if status < 0:
        return f"its process died of signal {-status}"
    return f"its process exited with status {status}" if status else None


def _empty(settings: Settings) -> Result:
    return {"status": "unfinished", "model": model_name(settings.model), "rows": []}


def _prepare(parts: Sequence[str], settings: Settings, scratch: Path, limit: float) -> Settings:
    """Compile, and export a synthetic model. If that fails, each part still tries for itself."""
    began, path = time.monotonic(), scratch / "model.gguf"
    exports = False
    if settings.model.startswith(PREFIX):
        # Experts are made faster than their file is read, so only llama.cpp needs one.
        needless = set(parts) - {"compare"} if Synthetic.parse(settings.model).shape.experts else set()
        exports = bool(set(parts) - {"doctor", "probe"} - needless)
    exporting = replace(settings, exported=str(path)) if exports else settings
    arguments = ["monokernel.bench.worker", "prepare", str(scratch), exporting.to_json(), *parts]
    problem = run_module(arguments, limit)
    notice(f"Preparing failed: {problem}." if problem else f"Prepared in {time.monotonic() - began:.1f} s.")
    return exporting if path.exists() else settings


def _doctor(limit: float) -> tuple[Result, str | None]:
    with TemporaryFile() as output:
        problem = run_module(["monokernel", "doctor"], limit, output)
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    return {"status": "ok", "rows": [{"line": line} for line in lines]}, problem
