"""The log-probabilities of a prompt, for `echo`."""

from __future__ import annotations

import threading

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError
from monokernel.runtime.backends.interface import Logprobs
from monokernel.runtime.engine import Engine


def score_prompt(engine: Engine, ids: list[int], top: int, unwanted: threading.Event) -> list[Logprobs]:
    """For each token but the first, which nothing predicts. It blocks until the end, or until `unwanted`."""
    entries: list[Logprobs] = []

    def store(position: int, logits: NDArray[np.float32]) -> None:
        if unwanted.is_set():
            raise MonokernelError("The request was abandoned.")
        entries.extend(_scored(row, ids[target], top) for target, row in enumerate(logits, position + 1))

    if len(ids) > 1:
        engine._score(ids[:-1], 0, store)
    return entries


def _scored(logits: NDArray[np.float32], token: int, top: int) -> Logprobs:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    best: list[int] = []
    if top:
        among = np.flatnonzero(shifted >= (0 if top == 1 else np.partition(shifted, -top)[-top]))
        best = among[np.argsort(-shifted[among], kind="stable")[:top]].tolist()
    return Logprobs(token, float(shifted[token]) - total, tuple((i, float(shifted[i]) - total) for i in best))
