import json

import pytest
from click.testing import CliRunner

from monokernel.cli.main import main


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
