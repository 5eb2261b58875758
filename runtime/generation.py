"""The caller's handle on one reply."""

from __future__ import annotations

import math
from copy import deepcopy
from typing import TYPE_CHECKING

from monokernel.runtime.completion import Chunk, Completion, Timings, joined
from monokernel.runtime.reply import Reply

if TYPE_CHECKING:
    from monokernel.runtime.engine import Engine


class Generation:
    """A reply in progress. Iterate over it for chunks, or ask for its result, or both.

    It advances whenever some thread or coroutine waits on any generation of its engine. Dropping the last
    reference to it cancels it.
    """

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self._engine = engine  # An engine that nothing refers to closes itself.
        self._runner = engine._runner
        self._reply = reply
        self._chunks_read = 0

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Chunk:
        reply, index = self._reply, self._chunks_read
        self._runner.wait(reply, lambda: len(reply.chunks) > index)
        if self._chunks_read == len(reply.chunks):
            raise reply.error or StopIteration
        self._chunks_read += 1
        return reply.chunks[self._chunks_read - 1]

    def __aiter__(self) -> Generation:
        return self

    async def __anext__(self) -> Chunk:
        reply = self._reply
        if not reply.done and len(reply.chunks) == self._chunks_read:
            await self._engine._pump.wait(reply, self._chunks_read + 1)
        if self._chunks_read == len(reply.chunks):
            raise reply.error or StopAsyncIteration
        self._chunks_read += 1
        return reply.chunks[self._chunks_read - 1]

    def ready(self) -> list[Chunk]:
        """Take the unread chunks that are there already, without waiting."""
        chunks = self._reply.chunks[self._chunks_read :]
        self._chunks_read += len(chunks)
        return chunks

    @property
    def done(self) -> bool:
        """Whether `result` would return without waiting."""
        return self._reply.done

    def cancel(self) -> None:
        """End the reply within a step, keeping what it has so far. Any thread may call this."""
        self._runner.cancel(self._reply)

    def result(self) -> Completion:
        """Wait for the end, and return the whole reply, chunks already read included."""
        reply = self._reply
        self._runner.wait(reply)
        if reply.error:
            raise reply.error
        decoded, whole = reply.sampled - reply.undecoded, joined(reply.chunks)
        scored = reply.sampling is not None and reply.sampling.logprobs is not None
        admitted_at = reply.admitted_at or reply.finished_at
        first_token_at = reply.first_token_at or reply.finished_at
        decode_s = reply.finished_at - first_token_at
        return Completion(
            text=whole.text,
            token_ids=reply.tokens[reply.prompt_tokens :].tolist(),
            reasoning=whole.reasoning,
            tool_calls=deepcopy(whole.tool_calls),  # A session has yet to record the originals.
            logprobs=whole.logprobs if scored else None,
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            steps=reply.steps,
            drafted=reply.drafted,
            accepted=reply.accepted,
            model=self._engine.model_name,
            device=self._engine.device,
            timings=Timings(
                queued_s=admitted_at - reply.submitted_at,
                prefill_s=first_token_at - admitted_at,
                decode_s=decode_s,
                total_s=reply.finished_at - reply.submitted_at,
                decode_tokens_per_s=decoded / decode_s if decoded > 0 and decode_s else None,
            ),
            stop_string=reply.stop_string,
        )

    async def aresult(self) -> Completion:
        """As `result`, for a coroutine. Cancelling the task that awaits a reply cancels the reply."""
        if not self._reply.done:
            await self._engine._pump.wait(self._reply, math.inf)
        return self.result()

    def __del__(self) -> None:
        self.cancel()
