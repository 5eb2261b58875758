import json

import pytest
from click.testing import CliRunner

from monokernel.cli.main import main
from tests.runtime.scripted import ScriptedDevice


@pytest.fixture
def scripted(monkeypatch):
    """The scripted device that commands run in this process get. It answers "Ok" unless told otherwise."""
    device = ScriptedDevice(4096, 1)
    device.script = [*b"Ok", 258]
    device.close = lambda: None  # It serves one command after another.
    monkeypatch.setattr("monokernel.runtime.engine.open_device", lambda *_: device)
    return device


@pytest.fixture
def cli():
    """Runs a command in this process. Any exception that would print a traceback fails the test."""

    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, [*map(str, arguments)], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def cli_json(cli):
    def run(*arguments, stdin=None):
        result = cli(*arguments, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def refusal(cli):
    """The message of a command that must fail and print no result."""

    def run(*arguments, stdin=None):
        result = cli(*arguments, stdin=stdin)
        assert (result.exit_code != 0, result.stdout) == (True, "")
        return result.stderr

    return run
