"""Notices and progress bars. They go to stderr, so that stdout holds only results."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Advance(Protocol):
    """Reports that `amount` more of the work is done."""

    def __call__(self, amount: float = 1) -> None: ...


def notice(text: str) -> None:
    """Tell the user one line."""
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Advance]:
    """Show a bar that vanishes when the block ends; off a terminal, print the label once."""
    if not sys.stderr.isatty():
        notice(f"{label}...")
        yield lambda amount=1: None
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount=1: bar.advance(task, amount)
