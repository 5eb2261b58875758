"""The caller's handle on one reply."""

from __future__ import annotations

from typing import TYPE_CHECKING

from monokernel.runtime.completion import Chunk, Completion, Timings
from monokernel.runtime.jobs import TextJob
from monokernel.runtime.runner import Runner

if TYPE_CHECKING:
    from monokernel.runtime.engine import Engine


class Generation:
    """A reply in progress. Iterate over it for chunks, or ask for its result, or both.

    It advances whenever some thread waits on any generation of its engine. Dropping the last reference
    to it cancels it.
    """

    def __init__(self, engine: Engine, runner: Runner, job: TextJob, model: str) -> None:
        self._engine = engine  # An engine that nothing refers to closes itself.
        self._runner = runner
        self._job = job
        self._model = model
        self._chunks_read = 0

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Chunk:
        job, index = self._job, self._chunks_read
        self._runner.wait(job, lambda: len(job.chunks) > index)
        if index < len(job.chunks):
            self._chunks_read = index + 1
            return job.chunks[index]
        raise job.error or StopIteration

    @property
    def done(self) -> bool:
        """Whether `result` would return without waiting."""
        return self._job.done

    def cancel(self) -> None:
        """End the reply within a step, keeping what it has so far. Any thread may call this."""
        self._runner.cancel(self._job)

    def result(self) -> Completion:
        """Wait for the end, and return the whole reply, chunks already read included."""
        job = self._job
        self._runner.wait(job)
        if job.error:
            raise job.error
        steps = max(job.sampled - 1, 0)
        admitted_at = job.admitted_at or job.finished_at
        first_token_at = job.first_token_at or job.finished_at
        decode_s = job.finished_at - first_token_at
        return Completion(
            text="".join(chunk.text for chunk in job.chunks),
            token_ids=job.tokens[job.prompt_tokens :],
            reasoning="",
            tool_calls=[],
            finish_reason=job.finish_reason,
            prompt_tokens=job.prompt_tokens,
            cached_tokens=0,
            steps=steps,
            model=self._model,
            device=self._engine.device,
            timings=Timings(
                queued_s=admitted_at - job.submitted_at,
                prefill_s=first_token_at - admitted_at,
                decode_s=decode_s,
                total_s=job.finished_at - job.submitted_at,
                decode_tokens_per_s=steps / decode_s if steps and decode_s else None,
            ),
        )

    def __del__(self) -> None:
        self.cancel()
