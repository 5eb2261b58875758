"""Continuous batching: which rows run in the next launch. There is no device and no thread in here."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from monokernel.limits import MAX_BURST, MAX_ROWS
from monokernel.runtime.device import Capacity, Row, Sampling
from monokernel.runtime.pages import PagePool, pages_for


@dataclass(eq=False, slots=True)
class Request:
    """A sequence to extend or to score. `tokens` is the truth, and KV holds its first `evaluated`.

    Evaluating a position again is harmless, so a step whose result is lost is simply run again.
    """

    tokens: list[int]
    #: The length to which `tokens` may grow.
    limit: int
    #: None for a request that wants logits instead of new tokens.
    sampling: Sampling | None
    #: For such a request, the first position whose logits it wants.
    score_from: int = 0
    #: What the reply will probably resemble, for `sampling.predicted`.
    prediction: Sequence[int] = ()
    #: Prompt tokens whose KV was reused.
    cached_tokens: int = 0
    #: Forward passes after the one that gave the first token.
    steps: int = 0
    #: Tokens that the device drafted, and those of them that were right.
    drafted: int = 0
    accepted: int = 0
    #: Whether a token has been sampled.
    replying: bool = False
    evaluated: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    #: Rows that were built ahead of their step.
    prepared: list[Row] = field(default_factory=list)

    def rows(self, start: int, count: int) -> list[Row]:
        if self.prepared and self.prepared[0].position == start:
            return self.prepared[:count]
        last = len(self.tokens) - 1
        return [
            Row(self.slot, position, token, self.sampling if position == last else None)
            for position, token in enumerate(self.tokens[start : start + count], start)
        ]

    def extend(self, token: int) -> None:
        """Record a sampled token. It stays unevaluated until it is fed back."""
        self.tokens.append(token)
        self.evaluated = len(self.tokens) - 1


R = TypeVar("R", bound=Request)


@dataclass(slots=True)
class Launch(Generic[R]):
    """The rows of a first step, and how many steps to run from them."""

    rows: list[Row] = field(default_factory=list)
    steps: int = 1
    #: The requests that get a token from each step, in row order.
    sampling: list[R] = field(default_factory=list)
    #: The other requests, each with the number of tokens evaluated once the step has run.
    prefilling: list[tuple[R, int]] = field(default_factory=list)
    #: Set if the rows are this request's alone, and are run for their logits.
    scoring: R | None = None

    def add(self, request: R, count: int) -> None:
        rows = request.rows(request.evaluated, count)
        self.rows += rows
        if rows[-1].sampling:
            self.sampling.append(request)
        else:
            self.prefilling.append((request, request.evaluated + len(rows)))

    def prepare_next(self) -> None:
        """Build the next prefill rows while the device is busy with these."""
        if self.prefilling:
            request, evaluated = self.prefilling[-1]
            request.prepared = request.rows(evaluated, MAX_ROWS)

    def commit_prefill(self) -> None:
        """Record that the first step has run."""
        for request, evaluated in self.prefilling:
            request.evaluated = evaluated


class Scheduler(Generic[R]):
    """Admits requests in order of arrival, and packs their rows into launches.

    A request is admitted with every page that it could need, so one that runs can always finish,
    and one that waits is only waiting for others to finish. That rules out deadlock.
    """

    def __init__(self, capacity: Capacity, max_burst: int = MAX_BURST) -> None:
        if capacity.slots > MAX_ROWS or capacity.pages < pages_for(capacity.max_context):
            raise ValueError(f"{capacity} must hold one full context, in at most {MAX_ROWS} slots")
        self.pool = PagePool(capacity.pages)
        self.waiting: deque[R] = deque()
        self.running: list[R] = []
        self._capacity = capacity
        self._max_burst = max_burst

    def add(self, request: R) -> None:
        if request.limit > self._capacity.max_context:
            raise ValueError(f"{request.limit} tokens exceed {self._capacity}")
        self.waiting.append(request)

    def admit(self) -> R | None:
        """Give the longest-waiting request a slot and pages, if there are enough, and return it.

        No launch may be in flight: it could still be writing to the pages of a removed request.
        """
        if not self.waiting or len(self.running) == self._capacity.slots:
            return None
        request = self.waiting[0]
        if pages_for(request.limit) > self.pool.available:
            return None
        request.slot = min(set(range(self._capacity.slots)) - {other.slot for other in self.running})
        request.pages = self.pool.allocate(pages_for(request.limit))
        self.running.append(self.waiting.popleft())
        return request

    def remove(self, request: R) -> None:
        """Forget a request, whether it runs, waits or is already gone."""
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        pages, request.pages = request.pages, []
        self.pool.release(pages)

    def plan(self) -> Launch[R] | None:
        """The next launch: a row for each decoding request, then prefill in the rows left over."""
        launch: Launch[R] = Launch()
        prompts: list[tuple[R, int]] = []
        for request in self.running:
            pending = (len(request.tokens) if request.sampling else request.score_from) - request.evaluated
            if pending <= 0:
                launch = Launch(scoring=request)
                launch.add(request, MAX_ROWS)
                return launch
            if pending == 1 and request.sampling:
                launch.add(request, 1)
            else:
                prompts.append((request, pending))
        for request, pending in prompts:
            if free := MAX_ROWS - len(launch.rows):
                launch.add(request, min(pending, free))
        if not launch.rows:
            return None
        if len(launch.sampling) == len(launch.rows):
            launch.steps = min(self._max_burst, *(r.limit - len(r.tokens) for r in launch.sampling))
        return launch
