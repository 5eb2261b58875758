"""Holds a reply to a grammar: the device gets a mask for each token that it picks, and the forced ones."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_FORCED
from monokernel.runtime.backends.interface import NON_FINITE, STALLED, Detail, Guide, Logprobs, Sampling
from monokernel.runtime.reply import Reply
from monokernel.runtime.scheduler.request import Request, non_finite_error

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

#: Fewer masks than this are made sooner than a pool of threads wakes.
_POOLED_MASKS = 3
_MOST_THREADS = 4


@cache
def _pool() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))


class GuidedReply(Reply):
    """Forced tokens join `tokens` as soon as they are known, and the device catches up with them.

    A reply with log-probabilities needs the model's word on each token, so it takes them one to a step.
    """

    def __init__(
        self, matcher: LLMatcher, vocab: int, prompt: Sequence[int], sampling: Sampling, **reply: Any
    ) -> None:
        super().__init__(prompt, replace(sampling, guided=True), **reply)
        self._matcher = matcher
        self._jumps = sampling.logprobs is None
        self._forced: deque[int] = deque()
        self._mask = np.zeros(-(-vocab // 32), np.uint32)
        self._follow_grammar()
        self.undecoded += self.sampled
        if not self.done:  # A grammar's first mask is its slowest, and no step waits for it here.
            self.make_masks([self])

    @property
    def pending(self) -> int:
        count = super().pending
        return 1 if self._jumps and self.first_token_at and count <= 1 + MAX_FORCED else count

    def guide(self) -> Guide:
        forced = self.tokens[max(self.evaluated + 1, len(self.tokens) - MAX_FORCED) :]
        return Guide(len(self.tokens), forced, None if self.lacks_mask else self._mask)

    def take_token(self, token: int, detail: Detail | None, place: int) -> None:
        if token == STALLED:
            return
        self.evaluated += 1
        if token == NON_FINITE:
            return self.fail(non_finite_error(self.evaluated - 1))
        if not self.first_token_at:
            self.first_token_at = perf_counter()
        elif not place:
            self.steps += 1
        if self.evaluated == len(self.tokens):  # Otherwise the device has only repeated a forced token.
            self._accept(token, detail.logprobs[place] if detail and detail.logprobs else None)
            self._follow_grammar()
            self.outran_burst |= len(self.tokens) - self.evaluated > 1 + MAX_FORCED

    @staticmethod
    def make_masks(requests: Sequence[Request]) -> None:
        replies = cast(Sequence[GuidedReply], requests)
        if len(free := [reply for reply in replies if not reply._forced]) >= _POOLED_MASKS:
            masks = np.empty((len(free), len(free[0]._mask)), np.uint32)
            matchers = [(reply._matcher, index) for index, reply in enumerate(free)]
            _pool().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks[0].nbytes, len(masks))
            for reply, mask in zip(free, masks, strict=True):
                reply._mask = mask
        else:
            for reply in free:
                reply._matcher.unsafe_compute_mask_ptr(reply._mask.ctypes.data, reply._mask.nbytes)
        for reply in replies:
            if reply._forced:
                word, bit = divmod(reply._forced[0], 32)
                reply._mask[:], reply._mask[word] = 0, 1 << bit
            elif reply._matcher.is_error():
                reply._give_up()
            reply.lacks_mask = False

    def _accept(self, token: int, logprobs: Logprobs | None = None) -> None:
        if self._forced:
            self._forced.popleft()
        if self._matcher.consume_token(token):
            self._append(token, logprobs)
        else:
            self._give_up()

    def _follow_grammar(self) -> None:
        """Take what it forces next, up to its end."""
        self.lacks_mask = True
        while not self.done:
            if self._matcher.is_error():
                return self._give_up()
            if self._matcher.is_stopped():
                self.sampled += 1  # The end token, which takes no step.
                return self._finish("eos")
            if not self._forced:
                self._forced += self._matcher.compute_ff_tokens()
            if not (self._forced and self._jumps):
                return
            self._accept(self._forced[0])

    def _give_up(self) -> None:
        made, cause = len(self.tokens) - self.prompt_tokens, self._matcher.get_error()[:400]
        if cause.startswith("panic") and "KeyboardInterrupt" in cause:
            self.cancel()  # Ctrl-C came as llguidance called our tokenizer, and it caught that.
            raise KeyboardInterrupt
        self.fail(MonokernelError(f"The constraint cannot be enforced after {made:,} tokens: {cause}"))
