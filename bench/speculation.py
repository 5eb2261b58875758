"""python -m monokernel.bench.speculation: tokens a step with drafts. It counts, so it needs no GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import click

from monokernel.bench.measures.speculation_tasks import TASKS, Task
from monokernel.errors import MonokernelError
from monokernel.loader.model import load_model
from monokernel.progress import notice
from monokernel.runtime.backends.interface import PREFILL_CHOICES
from monokernel.runtime.completion import Completion
from monokernel.runtime.engine import Engine
from monokernel.runtime.params import SamplingParams

#: A reply that was cut short is in a loop if this many of its last tokens came before in it.
_LOOP_TOKENS = 16


def loops(tokens: Sequence[int]) -> bool:
    end = tokens[-_LOOP_TOKENS:]
    return any(tokens[at : at + _LOOP_TOKENS] == end for at in range(len(tokens) - _LOOP_TOKENS))


def measure(engine: Engine, tasks: Sequence[Task], max_tokens: int) -> dict[str, list[Completion]]:
    """The greedy replies for each kind of task. They run one at a time, so that each has every free row."""
    params, replies = SamplingParams(temperature=0, max_tokens=max_tokens), defaultdict(list)
    for number, task in enumerate(tasks, 1):
        notice(f"Task {number} of {len(tasks)}: {task.kind}...")
        replies[task.kind].append(engine.generate(task.messages, params).result())
        if task.prediction:
            reply = engine.generate(task.messages, params, prediction=task.prediction).result()
            replies[f"{task.kind}, with a prediction"].append(reply)
    return replies


def table(replies: dict[str, list[Completion]]) -> str:
    """The pass that ends the prompt counts as a step, and an end token as a token."""
    rows = [["Task", "Replies", "Left out as loops", "Steps", "Drafted", "Accepted", "Tokens a step"]]
    rows.append(["---"] * len(rows[0]))
    for kind, every in replies.items():
        kept = [reply for reply in every if reply.finish_reason == "eos" or not loops(reply.token_ids)]
        steps = sum(reply.steps + 1 for reply in kept)
        drafted, accepted = sum(reply.drafted for reply in kept), sum(reply.accepted for reply in kept)
        counts = map(str, (len(kept), len(every) - len(kept), steps, drafted, accepted))
        rows.append([kind, *counts, f"{1 + accepted / steps:.2f}" if kept else "none"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--device", default="auto", show_default=True, metavar="auto|cuda|cuda:N|cpu")
@click.option("-n", "--max-tokens", type=click.IntRange(1, 4096), default=128, show_default=True)
@click.option("--prefill", type=click.Choice(PREFILL_CHOICES), default="auto", show_default=True)
def main(model: str, device: str, max_tokens: int, prefill: str) -> None:
    try:
        if (loaded := load_model(model)).synthetic:
            raise MonokernelError(
                f"{model} has random weights, so its drafts mean nothing. Use a trained model."
            )
        with Engine(
            loaded,
            device=device,
            max_batch=1,
            max_context=512 + max_tokens,
            speculate="lookup",
            prefill=prefill,
        ) as engine:
            click.echo(table(measure(engine, TASKS, max_tokens)))
    except MonokernelError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
