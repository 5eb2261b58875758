"""A request for logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from monokernel.runtime.ids import packed
from monokernel.runtime.scheduler.request import Request, non_finite_error
from monokernel.runtime.scheduler.runner import Runner

Consumer = Callable[[int, NDArray[np.float32]], None]


class Scoring(Request):
    """The logits of every position from `start` on, in pieces. It pauses while a piece is unread."""

    def __init__(self, tokens: Sequence[int], start: int) -> None:
        super().__init__(packed(tokens), len(tokens), None, start)
        self._piece: tuple[int, NDArray[np.float32]] | None = None

    @property
    def paused(self) -> bool:
        return self._piece is not None

    def take_logits(self, logits: NDArray[np.float32]) -> None:
        # What spoils KV spoils whole rows of logits, and the runner must hear of it. `read` checks the rest.
        if error := _not_finite(self.evaluated, logits[:, :1]):
            return self.fail(error)
        self._piece = self.evaluated, logits
        self.evaluated += len(logits)
        self.done = self.evaluated == len(self.tokens)

    def read(self, consume: Consumer) -> None:
        """Give any unread piece to `consume(position, logits)`. The device may make the next meanwhile."""
        if piece := self._piece:
            self._piece = None
            if error := _not_finite(*piece):
                raise error
            consume(*piece)

    def run(self, runner: Runner, consume: Consumer) -> None:
        """Read every piece on this thread, between its turns, so that no other request waits for that."""
        try:
            runner.submit(self)
            while not self.done or self.paused:
                runner.wait(self, lambda: self.paused)
                self.read(consume)
        finally:
            runner.cancel(self)
        if self.error:
            raise self.error


def _not_finite(position: int, logits: NDArray[np.float32]) -> Exception | None:
    finite = np.isfinite(logits).all(axis=1)
    return None if finite.all() else non_finite_error(position + int(finite.argmin()))
