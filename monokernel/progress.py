"""Notices and progress bars. They go to stderr, so that stdout holds only results."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Protocol

_line_by_line = ContextVar("line_by_line", default=False)


class Advance(Protocol):
    """Reports that `amount` more of the work is done."""

    def __call__(self, amount: float = 1) -> None: ...


def notice(text: str) -> None:
    """Tell the user one line."""
    print(text, file=sys.stderr, flush=True)


@contextmanager
def line_by_line() -> Iterator[None]:
    """Off a terminal, give each finished unit of work a line. That suits a command, but not a library."""
    before = _line_by_line.set(True)
    try:
        yield
    finally:
        _line_by_line.reset(before)


@contextmanager
def progress(label: str, total: float | None = None, *, units: str = "") -> Iterator[Advance]:
    """Show a bar that vanishes when the block ends; off a terminal, print the label once.

    If `total` counts a few slow things, `units` names them, and the count takes the percentage's place.
    """
    if not sys.stderr.isatty():
        notice(f"{label}...")
        began, done = time.monotonic(), 0.0

        def advance(amount: float = 1) -> None:
            nonlocal done
            done += amount
            if units and _line_by_line.get():
                notice(f"  {done:.0f} of {total} {units} done after {time.monotonic() - began:.0f} s")

        yield advance
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn(f"{{task.completed:.0f}} of {total} {units}") if units else bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount=1: bar.advance(task, amount)


@contextmanager
def progress_if_slow(label: str, total: float, seconds: float = 1) -> Iterator[Advance]:
    """As `progress`, from the first advance after so many `seconds`. Quicker work shows nothing."""
    due, unshown = time.monotonic() + seconds, 0.0
    shown: Advance | None = None

    def advance(amount: float = 1) -> None:
        nonlocal shown, unshown
        unshown += amount
        if not shown and time.monotonic() >= due:
            shown = stack.enter_context(progress(label, total))
        if shown:
            shown(unshown)
            unshown = 0

    with ExitStack() as stack:
        yield advance
