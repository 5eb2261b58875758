"""This engine and a peer on the same cases, turn and turn about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, Protocol

from monokernel.bench.measures.users import Prompts, reply_room, time_first_token, time_steps
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.errors import MonokernelError
from monokernel.limits import MAX_SLOTS
from monokernel.runtime.engine import Engine

#: By the name of each setting to try, a run of the peer that gives the seconds of each repetition.
Trials = Mapping[str, Callable[[], list[float]]]


class Peer(Protocol):
    def decode(self, users: int, context: int, steps: int) -> Trials:
        """The mean step."""

    def prefill(self, length: int) -> Trials: ...

    def facts(self) -> dict[str, Any]:
        """Its build, and in `gpu_info` the card that it ran on, if it ran on one."""


@dataclass(frozen=True, slots=True)
class Case:
    #: What is measured, as it appears in the result.
    label: dict[str, Any]
    #: One repetition of ours, in seconds.
    ours: Callable[[], float]
    theirs: Trials
    #: The peer's turns. Each may load the model again, so only one user's case gets two.
    turns: int = 1


def open_engine(subject: Subject) -> Engine:
    s = subject.settings
    longest = max(s.contexts[0] + reply_room(s.steps), s.prompts[-1] + 1)
    return subject.engine(min(s.users + 1, MAX_SLOTS), longest, checked=True)


def compare(engine: Engine, peer: Peer, s: Settings) -> Iterator[dict[str, Any]]:
    """A row for each case, whether or not the peer could run it."""
    context, prompt, prompts = s.contexts[0], s.prompts[-1], Prompts(engine.config.vocab)
    users = [prompts.fresh(context) for _ in range(s.users)]
    cases = [
        Case(
            {"case": "decode", "context": context, "steps": s.steps, "batch": batch},
            partial(_mean_step, engine, users[:batch], s.steps),
            peer.decode(batch, context, s.steps),
            turns=2 if batch == 1 else 1,
        )
        for batch in sorted({1, s.users})
    ]
    cases.append(
        Case(
            {"case": "prefill", "prompt": prompt},
            lambda: time_first_token(engine, prompts.fresh(prompt)),
            peer.prefill(prompt),
        )
    )
    cases[0].ours()  # Warms up.
    for case in cases:
        yield case.label | interleave(case) | {"peer": peer.facts()}


def interleave(case: Case) -> dict[str, Any]:
    """Ours runs twice before, between and after the peer's turns. Later turns keep its fastest setting.

    Settings that fail are listed in `failed_settings`. If all do, the row has a `problem` and no `peer_us`.
    """
    ours = [case.ours(), case.ours()]
    theirs: dict[str, list[float]] = {}
    failures: dict[str, str] = {}
    settings = list(case.theirs)
    for _ in range(case.turns):
        for name in settings:
            try:
                theirs[name] = theirs.get(name, []) + case.theirs[name]()
            except MonokernelError as error:
                failures[name] = str(error)
        settings = sorted(theirs, key=lambda name: median(theirs[name]))[:1]
        ours += [case.ours(), case.ours()]

    row: dict[str, Any] = {"ours_us": 1e6 * median(ours)}
    if settings:
        row |= {"peer_us": 1e6 * median(theirs[settings[0]]), "setting": settings[0]}
    else:
        row["problem"] = next(iter(failures.values()))
    if failures:
        row["failed_settings"] = failures
    runs = {"ours": ours} | {f"peer_{name}": seconds for name, seconds in theirs.items()}
    return row | {"runs_us": {name: [1e6 * run for run in seconds] for name, seconds in runs.items()}}


def _mean_step(engine: Engine, users: list[list[int]], steps: int) -> float:
    return float(time_steps(engine, users, steps)[0].mean())
