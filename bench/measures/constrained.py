"""What a grammar adds to a step, and what its forced tokens save a tool call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from monokernel.bench.measures.users import SAMPLED, Prompts, reply_room, time_steps
from monokernel.bench.subject import Subject
from monokernel.runtime.completion import Completion
from monokernel.runtime.engine import Engine
from monokernel.runtime.params import SamplingParams

#: The inside of a JSON string: the widest mask that a schema gives, with nothing forced.
_STRING = r'[^"\\\x00-\x1F\x7F]*'
#: Enough for any reply to CALL, even at a byte for each token.
_CALL_TOKENS = 320


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


#: Every value is bounded, so that random weights finish it too.
CALL = _object(
    name={"const": "search_flights"},
    arguments=_object(
        origin={"type": "string", "pattern": "^[A-Z]{3}$"},
        destination={"type": "string", "pattern": "^[A-Z]{3}$"},
        departure_date={"type": "string", "format": "date"},
        passenger_count={"type": "integer", "minimum": 1, "maximum": 9},
        cabin_class={"enum": ["economy", "premium_economy", "business", "first"]},
        refundable_only={"type": "boolean"},
        note_to_agent={"type": "string", "maxLength": 12},
    ),
)


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    s, prompts = subject.settings, Prompts(subject.model.outline.config.vocab)
    context = s.contexts[0]
    with subject.engine(max(s.users, 2), context + max(reply_room(s.steps), _CALL_TOKENS)) as engine:
        endless = replace(
            SAMPLED, regex=_STRING, logit_bias=dict.fromkeys(subject.model.end_tokens, -math.inf)
        )
        for batch in sorted({1, s.users}):
            users = [prompts.fresh(context) for _ in range(batch)]
            runs = [
                [time_steps(engine, users, s.steps, p) for p in (SAMPLED, endless)] for _ in range(s.repeats)
            ]
            free, held = (median(float(run[side][0].mean()) for run in runs) for side in (0, 1))
            times = {"free_us": 1e6 * free, "constrained_us": 1e6 * held}
            yield {"case": "step", "batch": batch, **times, **_host(engine, endless, runs[0][1][1][:1])}
        yield _calls(engine, prompts.fresh(context), s.repeats)


def _calls(engine: Engine, prompt: list[int], repeats: int) -> dict[str, Any]:
    """Whole replies, from the call to `generate`, to a prompt that is cached."""

    def timed(params: SamplingParams) -> tuple[float, Completion]:
        began = perf_counter()
        reply = engine.generate(prompt, params).result()
        return perf_counter() - began, reply

    params = replace(SAMPLED, json_schema=CALL, ignore_eos=False)
    timed(replace(SAMPLED, max_tokens=1))
    calls = [timed(replace(params, seed=seed)) for seed in range(repeats)]
    replies = [reply for _, reply in calls]
    texts = [timed(replace(SAMPLED, seed=0, max_tokens=len(reply.token_ids))) for reply in replies]
    tokens = sum(len(reply.token_ids) for reply in replies)
    return {
        "case": "call",
        "batch": 1,
        "tokens": tokens / repeats,
        "steps_per_token": sum(1 + reply.steps for reply in replies) / tokens,
        "free_us": 1e6 * sum(seconds for seconds, _ in texts) / repeats,
        "constrained_us": 1e6 * sum(seconds for seconds, _ in calls) / repeats,
        **_host(engine, params, replies),
    }


def _host(engine: Engine, params: SamplingParams, replies: list[Completion]) -> dict[str, float]:
    """The host's work from a sampled token to the next mask, as those replies are replayed with no device."""
    seconds = []
    for tokens in (reply.token_ids for reply in replies):
        reply = engine._reply_to([0], params, None, None)
        while not reply.done and reply.sampled < len(tokens):
            reply.evaluated, began = len(reply.tokens) - 1, perf_counter()
            reply.take_token(tokens[reply.sampled], None, 0)
            if not reply.done:
                reply.make_masks([reply])
                seconds.append(perf_counter() - began)
    return {"mask_us": 1e6 * float(np.mean(seconds)), "mask_p99_us": 1e6 * float(np.quantile(seconds, 0.99))}
