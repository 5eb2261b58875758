"""From `monokernel generate` to its first token, by phase, and how long an engine takes to open."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from time import monotonic, perf_counter
from typing import Any

from monokernel import phases
from monokernel.bench.subject import ROOT, Subject
from monokernel.errors import MonokernelError
from monokernel.runtime.backends.cuda import card, verdicts
from monokernel.runtime.engine import Engine

PROMPT = "Why is the sky blue?"


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    # The likeliest first token may open a thought or be part of a character, and then nothing is printed.
    letter = subject.model.tokenizer.encode_exactly("A")[0]
    with subject.model_file() as path, _empty_cache() as cache:
        for cached, count in (("nothing", 1), ("everything", subject.settings.repeats)):
            runs = [_generate(subject, path, letter, cache) for _ in range(count)]
            _check_verdicts(subject)
            seconds, by_phase = sorted(runs, key=lambda run: run[0])[count // 2]
            yield {
                "command": "generate",
                "cached": cached,
                "seconds": seconds,
                "runs_s": [each for each, _ in runs],
                "phases_s": by_phase,
                "vocabulary": len(subject.model.tokenizer),
            }
        if subject.settings.device == "cuda":
            yield from _engine_openings(subject)


def _generate(subject: Subject, path: Path, letter: int, cache: Path) -> tuple[float, dict[str, float]]:
    """The seconds from a new process's start to the first byte on its stdout, and those of each phase."""
    s, marks = subject.settings, cache / "phases.txt"
    command = [sys.executable, "-m", "monokernel", "generate", "-m", str(path), "--device", s.device]
    command += ["--prefill", s.prefill, "-n", "1", "-l", f"{letter}+1000", PROMPT]
    command.append("--no-think" if subject.model.has_template else "--raw")
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"PYTHONPATH": search, phases.VARIABLE: str(marks)}
    if environment.pop("PYTHONDONTWRITEBYTECODE", ""):  # An installed package has its bytecode.
        environment["PYTHONPYCACHEPREFIX"] = str(cache / "bytecode")

    marks.write_bytes(b"")
    with TemporaryFile() as errors:
        began = monotonic()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as process:
            assert process.stdout
            printed, ended = process.stdout.read(1), monotonic()
            process.stdout.read()
        if process.returncode or not printed:
            errors.seek(0)
            said = " ".join(errors.read().decode(errors="replace").splitlines()[-1:])
            fault = f"ended with status {process.returncode}" if process.returncode else "printed nothing"
            raise MonokernelError(f"`monokernel generate` {fault}. {said}")
    return ended - began, split_by_phase(marks.read_text(encoding="utf-8"), began, ended)


def split_by_phase(marks: str, began: float, ended: float) -> dict[str, float]:
    """They sum to the whole. What follows the last mark is the first step."""
    seconds: dict[str, float] = defaultdict(float)
    for line in [*marks.splitlines(), f"{ended} step"]:
        time, phase = line.split()
        seconds[phase] += float(time) - began
        began = float(time)
    return dict(seconds)


def _engine_openings(subject: Subject) -> Iterator[dict[str, Any]]:
    """The context, the weights on the host and the tokenizer are there before the clock starts."""
    model, s = subject.model, subject.settings
    _ = model.weights, model.tokenizer

    def open_engine() -> float:
        began = perf_counter()
        with Engine(model, device="cuda", max_batch=1, max_context=s.contexts[0], prefill=s.prefill):
            seconds = perf_counter() - began
        _check_verdicts(subject)
        return seconds

    checking, checked = [], []
    for _ in range(s.repeats):
        shutil.rmtree(verdicts.folder())
        checking.append(open_engine())
        checked.append(open_engine())
    yield {"cached": "kernels", "seconds": median(checking), "runs_s": checking}
    yield {"cached": "kernels and verdict", "seconds": median(checked), "runs_s": checked}


def _check_verdicts(subject: Subject) -> None:
    if subject.settings.device != "cuda":
        return
    for _, failure in verdicts.Verdicts(card.identity(subject.gpu)).failures():
        raise MonokernelError(f"The kernel's fast forms failed their first-use check. {failure}")
    if not verdicts.folder().exists():
        raise MonokernelError("The first-use check left no verdict. Run `monokernel doctor`.")


@contextmanager
def _empty_cache() -> Iterator[Path]:
    before = os.environ.get("MONOKERNEL_CACHE")
    with TemporaryDirectory(prefix="monokernel-") as folder:
        os.environ["MONOKERNEL_CACHE"] = folder
        try:
            yield Path(folder)
        finally:
            if before is None:
                del os.environ["MONOKERNEL_CACHE"]
            else:
                os.environ["MONOKERNEL_CACHE"] = before
