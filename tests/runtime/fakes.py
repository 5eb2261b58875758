"""A device whose "model" is a checksum, so that any misplaced token, page or position shows in its output."""

import threading

import numpy as np

from monokernel.limits import MAX_BURST, MAX_ROWS, PAGE_SIZE
from monokernel.runtime.device import NON_FINITE, Capacity, Row, Sampling
from monokernel.runtime.jobs import TextJob
from monokernel.runtime.pages import pages_for

VOCAB = 251


def next_token(tokens):
    return sum((index + 1) * (token + 7) for index, token in enumerate(tokens)) % VOCAB


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class ChecksumDevice:
    """Stores tokens as its KV, and asserts every rule of the Device interface.

    With `runs_ahead` a whole burst is computed at launch, as by a GPU that outruns its reader.
    """

    name = "cpu"

    def __init__(self, slots=4, max_context=128, pages=None, end_tokens=(), runs_ahead=False):
        self.capacity = Capacity(slots, max_context, pages or slots * pages_for(max_context))
        self.launches = []
        self.steps_run = 0
        self.before_step = lambda: None
        self.pick = next_token
        self.closed = False
        self.burst = None
        self._end_tokens = end_tokens
        self._runs_ahead = runs_ahead
        self._tables = [[] for _ in range(slots)]
        self._kv = {}

    def map_pages(self, slot, first, pages):
        self._check_idle()
        assert all(0 <= page < self.capacity.pages for page in pages)
        self._tables[slot][first:] = pages

    def launch(self, rows, steps=1):
        self._check_idle()
        assert 1 <= steps <= MAX_BURST
        self.launches.append((list(rows), steps))
        run = self._run(rows, steps)
        self.burst = Burst(iter(list(run)) if self._runs_ahead else run, stoppable=not self._runs_ahead)
        return self.burst

    def logits(self, rows):
        self._check_idle()
        return np.eye(VOCAB, dtype=np.float32)[self._step(rows)]

    def close(self):
        self._check_idle()
        self.closed = True

    def _check_idle(self):
        assert not self.closed
        assert self.burst is None or self.burst.ended

    def _cell(self, slot, position):
        assert position < self.capacity.max_context
        return self._tables[slot][position // PAGE_SIZE], position % PAGE_SIZE

    def _step(self, rows):
        self.before_step()
        self.steps_run += 1
        assert 1 <= len(rows) <= MAX_ROWS
        for index, row in enumerate(rows):
            if any(earlier.slot == row.slot for earlier in rows[:index]):
                assert rows[index - 1] == Row(row.slot, row.position - 1, rows[index - 1].token)
            self._kv[self._cell(row.slot, row.position)] = row.token
        return [self.pick([self._kv[self._cell(r.slot, p)] for p in range(r.position + 1)]) for r in rows]

    def _run(self, rows, steps):
        for _ in range(steps):
            picks = zip(rows, self._step(rows), strict=True)
            rows = [Row(r.slot, r.position + 1, token, r.sampling) for r, token in picks if r.sampling]
            yield [row.token for row in rows]
            ends = (r.token == NON_FINITE or r.token in self._end_tokens for r in rows)
            if not rows or any(ends):
                return


class Burst:
    def __init__(self, steps, stoppable):
        self.ended = False
        self.stopped = False
        self._steps = steps
        self._stoppable = stoppable
        self._reading = threading.Lock()

    def read(self):
        assert self._reading.acquire(blocking=False), "two threads are using the device"
        try:
            tokens = None if self.ended or (self.stopped and self._stoppable) else next(self._steps, None)
        finally:
            self._reading.release()
        self.ended = tokens is None
        return tokens

    def stop(self):
        self.stopped = True

    def close(self):
        self.ended = True


class NumberStream:
    def push(self, token):
        return f"<{token}>"

    def flush(self):
        return ""


def text_job(prompt, max_tokens, *, max_context=128, end_tokens=(), stops=None, stream=None):
    return TextJob(
        list(prompt),
        max_tokens=max_tokens,
        max_context=max_context,
        sampling=Sampling(),
        end_tokens=end_tokens,
        stream=stream or NumberStream(),
        stops=stops,
    )


def reply(job):
    return job.tokens[job.prompt_tokens :]
