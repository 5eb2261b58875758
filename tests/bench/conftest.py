import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monokernel.bench.subject import ROOT
from monokernel.cli.main import main


@pytest.fixture
def bench():
    """Runs `monokernel bench` in this process. An exception that would print a traceback fails the test."""

    def run(*arguments, **environment):
        return CliRunner().invoke(
            main, ["bench", *map(str, arguments)], env=environment, catch_exceptions=False
        )

    return run


@pytest.fixture
def on_cpu(bench):
    """One part's result for the tiny model."""

    def run(part, *arguments, **environment):
        done = bench(part, "-m", "synthetic:tiny", "--device", "cpu", "--json", *arguments, **environment)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)[part]

    return run


@pytest.fixture
def emulated():
    """Runs Python with these arguments on the emulator."""

    def run(*arguments, emulator=()):
        command = [
            sys.executable,
            "-m",
            "tests.emulator",
            *emulator,
            "--",
            sys.executable,
            *map(str, arguments),
        ]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.fixture
def program(tmp_path):
    """Writes a Python script as a program in `tmp_path`."""

    def write(name, source):
        (path := tmp_path / name).write_text(f"#!{sys.executable}\n{source}")
        path.chmod(0o755)
        return path

    return write
