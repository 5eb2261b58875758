"""Shows a reply as it comes: the answer on stdout, and the reasoning and the speed on stderr."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from monokernel.cli._text import write_text

if TYPE_CHECKING:
    from monokernel.runtime.completion import Completion
    from monokernel.runtime.generation import Generation


@contextmanager
def ctrl_c_cancels(generation: Generation) -> Iterator[None]:
    """End the reply between two steps, which keeps its KV. A second Ctrl-C interrupts as usual."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        generation.cancel()

    signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def stream(generation: Generation) -> Completion:
    thinking = False
    for chunk in generation:
        if chunk.reasoning:
            note(chunk.reasoning, end_line=False)
            thinking = True
        if chunk.text:
            if thinking:
                note("")
                thinking = False
            write_text(chunk.text)
    completion = generation.result()
    if thinking:
        note("")
    if completion.text and not completion.text.endswith("\n"):
        write_text("\n")
    return completion


def report(completion: Completion, *more: str) -> None:
    timings, cached = completion.timings, completion.cached_tokens
    prompt = f"{completion.prompt_tokens:,} prompt tokens" + (f" ({cached:,} cached)" if cached else "")
    speed = f" at {timings.decode_tokens_per_s:,.1f} tokens/s" if timings.decode_tokens_per_s else ""
    facts = [
        f"{prompt} in {timings.prefill_s * 1e3:,.1f} ms",
        f"{len(completion.token_ids):,} generated{speed}",
    ]
    if completion.drafted:
        facts.append(f"{completion.accepted:,} of {completion.drafted:,} drafts accepted")
    facts += [f"ended by {completion.finish_reason}", *more]
    note(f"[{completion.device}: {', '.join(facts)}]")


def note(text: str, *, end_line: bool = True) -> None:
    click.secho(text, err=True, dim=True, nl=end_line)
