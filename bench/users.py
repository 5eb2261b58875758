"""Users of an engine who decode in lockstep, timed where their caller sees the tokens."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError
from monokernel.runtime.engine import Engine
from monokernel.runtime.params import SamplingParams

#: What Qwen3's model card recommends.
SAMPLED = SamplingParams(temperature=0.7, top_k=20, top_p=0.8, min_p=0, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


def random_prompt(engine: Engine, length: int, seed: int) -> list[int]:
    prompt: list[int] = np.random.default_rng(seed).integers(engine.config.vocab, size=length).tolist()
    return prompt


class Users:
    """`count` replies that share every step, and are all at `position` once this returns.

    One user gets there by a prompt. Several start from one token each and decode their way there, because
    prompts are prefilled in turn, and the first user would be far ahead by the time the last one joined.
    """

    def __init__(self, engine: Engine, count: int, position: int, params: SamplingParams = SAMPLED) -> None:
        length = position if count == 1 else 1
        self._replies = [
            engine.generate(random_prompt(engine, length, seed), replace(params, seed=seed))
            for seed in range(count)
        ]
        #: The position that the next step evaluates, which is also the number of cached tokens before it.
        self.position = length - 1
        self.advance_to(position)

    def advance_to(self, position: int) -> None:
        while self.position < position:
            self._step()

    def time(self, steps: int) -> NDArray[np.float64]:
        """For each of the next steps, the seconds from the last user's token to that user's next."""
        arrivals = [perf_counter()]
        for _ in range(steps):
            self._step()
            arrivals.append(perf_counter())
        return np.diff(arrivals)

    def close(self) -> None:
        for reply in self._replies:
            reply.cancel()
        for reply in self._replies:
            reply.result()

    def _step(self) -> None:
        for reply in self._replies:
            chunk = next(reply, None)
            if chunk is None or not chunk.token_ids:
                raise MonokernelError(
                    f"A reply ended at position {self.position:,} ({reply.result().finish_reason})."
                )
        self.position += 1


def first_token_seconds(engine: Engine, length: int, seed: int) -> float:
    """From the call to `generate` on an idle engine until it yields a token. Nothing is cached."""
    prompt, params = random_prompt(engine, length, seed), replace(SAMPLED, seed=seed, max_tokens=1)
    began = perf_counter()
    reply = engine.generate(prompt, params)
    next(reply)
    return perf_counter() - began
