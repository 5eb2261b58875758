"""This engine against llama.cpp on one file, turn and turn about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from monokernel.bench.peer import Peer, Samples, find_peer
from monokernel.bench.subject import Skipped, Subject
from monokernel.bench.users import Prompts, reply_room, time_first_token, time_steps
from monokernel.errors import MonokernelError
from monokernel.limits import MAX_ROWS
from monokernel.runtime.engine import Engine


@dataclass(frozen=True, slots=True)
class Case:
    #: What is measured, as it appears in the result.
    label: dict[str, Any]
    #: One repetition of ours, in seconds.
    ours: Callable[[], float]
    #: The peer's repetitions, for each of the flash attention settings given.
    theirs: Callable[[Sequence[bool]], Samples] | None
    #: The peer's turns. Each starts a process that loads the model, so only the headline gets two.
    turns: int = 1


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    s = subject.settings
    if (program := find_peer(s.peer)) is None:
        raise Skipped("llama-bench is not on PATH. Install llama.cpp, or name it with --peer")
    context, prompt = s.contexts[0], s.prompts[-1]
    longest = max(context + reply_room(s.steps), prompt + 1)
    with subject.model_file() as path, subject.engine(min(s.users + 1, MAX_ROWS), longest) as engine:
        prompts = Prompts(engine.config.vocab)
        users = [prompts.fresh(context) for _ in range(s.users)]
        peer = Peer(program, path, s.repeats)
        decode = {"case": "decode", "context": context, "steps": s.steps}
        cases = [
            Case(
                decode | {"batch": 1},
                partial(_mean_step, engine, users[:1], s.steps),
                partial(peer.decode, context, s.steps),
                turns=2,
            ),
            Case(
                decode | {"batch": s.users},
                partial(_mean_step, engine, users, s.steps),
                partial(peer.decode_batch, s.users, context, s.steps) if peer.batched_bench else None,
            ),
            Case(
                {"case": "prefill", "prompt": prompt},
                lambda: time_first_token(engine, prompts.fresh(prompt)),
                partial(peer.prefill, prompt),
            ),
        ]
        cases[0].ours()  # Warms up.
        for case in cases:
            yield case.label | interleave(case) | {"peer": peer.build}


def interleave(case: Case) -> dict[str, Any]:
    """Ours runs twice before, between and after the peer's turns. Later turns keep its faster setting."""
    if case.theirs is None:
        return {"problem": "llama-batched-bench is not beside llama-bench."}
    ours = [case.ours(), case.ours()]
    theirs: Samples = {}
    flash = [True, False]
    for _ in range(case.turns):
        try:
            turn = case.theirs(flash)
        except MonokernelError as error:
            return {"problem": str(error)}
        for on, samples in turn.items():
            theirs.setdefault(on, []).extend(samples)
        flash = [min(theirs, key=lambda on: median(theirs[on]))]
        ours += [case.ours(), case.ours()]
    return {
        "ours_us": 1e6 * median(ours),
        "peer_us": 1e6 * median(theirs[flash[0]]),
        "flash_attention": flash[0],
        "runs_us": {
            "ours": [1e6 * run for run in ours],
            **{
                f"peer_flash_{'on' if on else 'off'}": [1e6 * run for run in runs]
                for on, runs in theirs.items()
            },
        },
    }


def _mean_step(engine: Engine, users: list[list[int]], steps: int) -> float:
    return float(time_steps(engine, users, steps)[0].mean())
