"""Runs Python under the emulator, in a process of its own."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict

    def assert_clean(self):
        assert self.status == 0 and not self.report["faults"], self.stdout[-3000:] + self.stderr[-3000:]
        assert self.report["launches"] > 0 and self.report["leaked_bytes"] == 0


def emulate(options, *arguments):
    """`options` are the emulator's, as one string. `arguments` are Python's."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        emulator = [sys.executable, "-m", "tests.emulator", "--report", report, *options.split(), "--"]
        done = subprocess.run(
            [*emulator, sys.executable, *map(str, arguments)],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert report.exists(), done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr, json.loads(report.read_text()))


def exercise(options, model="qwen3", form="default", *mutant, kernel="steps"):
    """Takes every path of the kernel, and checks the results."""
    return emulate(options, "-m", "tests.csrc.exercise", kernel, model, form, *mutant)
