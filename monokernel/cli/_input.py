"""A chat's messages, as typed at a terminal or sent down a pipe."""

from __future__ import annotations

import sys
from contextlib import suppress

import click

from monokernel.cli._text import argument_text, read_lines
from monokernel.errors import MonokernelError

BLOCK = '"""'


class Input:
    """Each line is a message, but the lines between two of BLOCK are one."""

    def __init__(self, encoding: str | None) -> None:
        self.interactive = bool(sys.stdin and sys.stdin.isatty())
        self._lines = read_lines(encoding)
        if self.interactive:
            with suppress(ImportError):
                import readline  # Importing it gives `input` line editing and a history.

                if "libedit" not in (readline.__doc__ or ""):
                    # A paste is one message, with its tabs and line breaks.
                    readline.parse_and_bind("set enable-bracketed-paste on")
                    readline.parse_and_bind("tab: tab-insert")

    def read(self) -> tuple[str, bool] | None:
        """The next message and whether it was a block, or None at the end of input."""
        line = self._line("> ")
        if line is None or line.strip() != BLOCK:
            return None if line is None else (line, False)
        lines = []
        while (line := self._line("| ")) is not None and line.strip() != BLOCK:
            lines.append(line)
        return "\n".join(lines), True

    def _line(self, prompt: str) -> str | None:
        if not self.interactive:
            return next(self._lines, None)
        if not sys.stdout.isatty():  # `input` would put the prompt among the replies.
            click.echo(prompt, err=True, nl=False)
            prompt = ""
        try:
            return argument_text("The message", input(prompt))
        except UnicodeDecodeError as error:
            raise MonokernelError(f"The message is not valid {error.encoding}. Check the locale.") from error
        except EOFError:
            click.echo(err=True)
            return None
