"""Persistent users on one system prompt. Each sends tool results, reads replies and compacts when long."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from monokernel.bench.measures.users import SAMPLED, Prompts, time_steps
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Skipped, Subject
from monokernel.loader.text.tokenizer import Tokenizer
from monokernel.runtime.chat.session import Session
from monokernel.runtime.completion import Completion

#: A gap between one user's tokens that is this many times the median is a stall.
STALL = 3
#: Room for what a template puts around a turn's messages.
_MARKUP_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Turn:
    user: int
    #: "first", "later", or "compacted" for one that began by compacting.
    kind: str
    began: float
    #: When each of the reply's tokens reached the caller.
    arrivals: list[float]
    result: Completion


class Words:
    """Seeded text in which each word is one token."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._random = np.random.default_rng(0)
        pieces = (tokenizer.decode([token]) for token in self._random.permutation(vocab)[:4000].tolist())
        self._words = [w for w in pieces if re.fullmatch(" [a-z]+", w) and len(tokenizer.encode(w)) == 1]
        if not self._words:
            raise Skipped("the model's vocabulary has no whole words to write tool results in")

    def text(self, tokens: int) -> str:
        return "".join(self._words[i] for i in self._random.integers(len(self._words), size=tokens))

    def about(self, mean: int) -> int:
        """From half of `mean` to one and a half times it, so that the users drift apart."""
        return int(self._random.integers(mean - mean // 2, mean + mean // 2 + 1))


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    s = subject.settings
    if not subject.model.has_template:
        raise Skipped("the model has no chat template")
    # A reply that is tokenized again after compaction may come out longer.
    context = s.prompts[-1] + s.growth + 4 * (s.tool_tokens + 2 * s.reply_tokens) + _MARKUP_TOKENS
    with subject.engine(max(s.users, 2), context, checked=True) as engine:
        words = Words(engine.tokenizer, engine.config.vocab)
        warm_up = Prompts(engine.config.vocab).fresh(s.tool_tokens)
        time_steps(engine, [warm_up], min(s.steps, s.reply_tokens))
        for users in sorted({1, s.users}, reverse=True):
            with ExitStack() as stack:
                system = words.text(s.prompts[-1])
                sessions = [stack.enter_context(engine.session(system=system)) for _ in range(users)]
                turns = asyncio.run(converse(sessions, words, s))
            yield {"users": users} | s.agent_case | summarise(turns)


async def converse(sessions: Sequence[Session], words: Words, s: Settings) -> list[Turn]:
    """All users start at once, and each takes its next turn as soon as it has read a reply."""
    scripts = [
        [(words.text(words.about(s.tool_tokens)), words.about(s.reply_tokens)) for _ in range(s.turns)]
        for _ in sessions
    ]
    turns: list[Turn] = []

    async def act(user: int, session: Session) -> None:
        for index, (text, length) in enumerate(scripts[user]):
            kind, began = "later" if index else "first", perf_counter()
            long = index and len(session.tokens) > s.prompts[-1] + s.growth
            if long and await session.acompact(keep_last=1):
                kind = "compacted"
            params = replace(SAMPLED, seed=user * s.turns + index, max_tokens=length)
            reply = await session.achat({"role": "tool" if index else "user", "content": text}, params)
            arrivals = [perf_counter() async for chunk in reply for _ in chunk.token_ids]
            turns.append(Turn(user, kind, began, arrivals, reply.result()))

    await asyncio.gather(*(act(user, session) for user, session in enumerate(sessions)))
    return turns


def summarise(turns: Sequence[Turn]) -> dict[str, Any]:
    results = [turn.result for turn in turns]
    seconds = max(turn.arrivals[-1] for turn in turns) - min(turn.began for turn in turns)
    gaps: dict[int, list[float]] = {}
    waits: dict[str, list[float]] = {}
    for turn in turns:
        gaps.setdefault(turn.user, []).extend(np.diff(turn.arrivals))
        waits.setdefault(turn.kind, []).append(turn.arrivals[0] - turn.began)
    rates = [len(own) / sum(own) for own in gaps.values()]
    every = np.concatenate(list(gaps.values()))
    return {
        "seconds": seconds,
        "mean_context": float(np.mean([r.prompt_tokens + len(r.token_ids) / 2 for r in results])),
        "prompt_tokens": sum(r.prompt_tokens for r in results),
        "prefilled_tokens": sum(r.prompt_tokens - r.cached_tokens for r in results),
        "generated_tokens": sum(len(r.token_ids) for r in results),
        "user_tokens_per_s": {"median": float(np.median(rates)), "least": float(min(rates))},
        "first_token_ms": {
            kind: {"turns": len(times), "median": 1e3 * float(np.median(times)), "most": 1e3 * max(times)}
            for kind, times in waits.items()
        },
        "gap_ms": {
            name: 1e3 * float(np.percentile(every, rank))
            for name, rank in (("median", 50), ("p99", 99), ("most", 100))
        },
        "gaps": len(every),
        "stalls": int(np.sum(every > STALL * np.median(every))),
    }
