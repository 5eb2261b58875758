"""python -m tests.soak: users generate, cancel, fork and compact at once, in a KV pool that is nearly full.

Every reply, a compaction's summary included, is then made again alone, and must have the same tokens.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from monokernel import Engine, MonokernelError, PromptTooLongError, SamplingParams
from monokernel.loader.model import load_model
from monokernel.runtime.reply import Reply

CONTEXT, USERS, ACTIONS = 384, 6, 6
WORDS = ["tide", "harbour", "the", "of", "north", "42", "é", "\n", "sails", "and"]


class RecordingEngine(Engine):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.replies: list[tuple[SamplingParams | None, Reply]] = []

    def _reply_to(self, tokens: Sequence[int], params: SamplingParams | None, *rest: Any) -> Reply:
        self.replies.append((params, reply := super()._reply_to(tokens, params, *rest)))
        return reply


def some_text(draw: random.Random, most: int) -> str:
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def some_params(draw: random.Random, *, raw: bool = False) -> SamplingParams:
    """Only raw text is constrained, since the grammar of a chat's reply depends on more than its tokens."""
    kinds: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0},
        {"repeat_penalty": 1.3, "frequency_penalty": 0.5},
        {"logprobs": 2},
        {"min_tokens": 2},
        *[{"regex": r"([0-9]{1,3} and then, [a-z]{2}\. )+", "presence_penalty": 0.5}] * (2 * raw),
    ]
    return SamplingParams(seed=draw.getrandbits(32), max_tokens=draw.randint(2, 40), **draw.choice(kinds))


def act(engine: Engine, draw: random.Random) -> Counter[str]:
    """One user's share of a round. All users have the same system text, and so share its pages."""
    sessions, done = [engine.session("You keep the log of a harbour.")], Counter[str]()
    for _ in range(ACTIONS):
        session = draw.choice(sessions)
        action = draw.choice(["chat", "chat", "generate", "cancel", "fork", "compact"])
        try:
            if action == "generate":
                prediction = some_text(draw, 9) if draw.random() < 0.3 else None
                engine.generate(
                    some_text(draw, 30), some_params(draw, raw=True), prediction=prediction
                ).result()
            elif action == "compact":
                session.compact(
                    draw.randint(0, 1), summary=draw.choice([None, True]), params=some_params(draw)
                )
            else:
                if action == "fork":
                    sessions.append(session := session.fork())
                reply = session.chat(some_text(draw, 12), some_params(draw))
                if action == "cancel":
                    list(itertools.islice(reply, draw.randint(0, 6)))
                    reply.cancel()
                reply.result()
        except PromptTooLongError:
            session.compact(0)
            action = "overflow"
        done[action] += 1
    return done


def compare(alone: Engine, params: SamplingParams | None, reply: Reply) -> int:
    """Returns how many tokens agreed."""
    prompt, made = (
        part.tolist() for part in (reply.tokens[: reply.prompt_tokens], reply.tokens[reply.prompt_tokens :])
    )
    if reply.finish_reason == "cancelled":
        assert params is not None
        params = replace(params, max_tokens=max(len(made), params.min_tokens or 0))
    expected = alone.generate(prompt, params).result().token_ids
    if made != (expected[: len(made)] if reply.finish_reason == "cancelled" else expected):
        raise MonokernelError(f"With {params}, the prompt {prompt} gave {made}, but alone {expected}.")
    return len(made)


def soak(name: str, device: str, seed: int, *, seconds: float = 0, tokens: int = 0) -> Counter[str]:
    """Runs whole rounds, at least one, until both that time and that many tokens are reached."""
    model, totals = load_model(name), Counter[str]()
    options: dict[str, Any] = {"device": device, "max_context": CONTEXT}
    with (
        RecordingEngine(
            model, max_batch=4, kv_tokens=CONTEXT * 3 // 2, speculate="lookup", **options
        ) as engine,
        Engine(model, max_batch=1, prefill="steps", **options) as alone,
        ThreadPoolExecutor(USERS) as pool,
    ):
        for each in engine, alone:  # Compiling takes none of the time.
            each.generate("Hi", SamplingParams(regex="[01]")).result()
        engine.replies.clear()
        end = time.monotonic() + seconds
        while not totals or time.monotonic() < end or totals["tokens"] < tokens:
            draws = [random.Random(f"{seed} {totals['rounds']} {user}") for user in range(USERS)]
            totals = sum(pool.map(act, [engine] * USERS, draws), totals)
            while engine.replies:
                totals["tokens"] += compare(alone, *engine.replies.pop())
            stats = engine.stats()
            if stats.pages_used or stats.window_pages_used or stats.running or stats.waiting or stats.fault:
                raise MonokernelError(f"The idle engine is not clean: {stats}.")
            totals["rounds"] += 1
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("-m", "--model", default="synthetic:qwen3-0.6b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=60)
    length.add_argument("--tokens", type=int, default=0, help="such as 1000000")
    given = parser.parse_args()
    try:
        seconds = 0 if given.tokens else given.seconds
        counts = soak(given.model, given.device, given.seed, seconds=seconds, tokens=given.tokens)
    except MonokernelError as error:
        sys.exit(f"Error, with seed {given.seed}: {error}")
    print("All agreed:", ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())))
