"""What lies on the GPU for each slot's request: its text, its drafter and its biases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.structs import BIAS, DRAFTER
from monokernel.limits import LONGEST_MATCH, MAX_LOGIT_BIASES
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.cuda.rows import options
from monokernel.runtime.backends.interface import Capacity, Sampling

#: Neither matches a token, nor the other. And a cursor that is near no place.
_GAP, _PADDING, _NOWHERE = -1, -2, -(2**30)


def _text_origin(capacity: Capacity) -> int:
    return LONGEST_MATCH + capacity.max_context + 1


class Slots:
    """They are written once for a request, and not for a launch. A slot's text is, by index:

    | the sequence's last LONGEST_MATCH tokens | the prediction | -1: a gap | 0 on: the sequence |
    """

    def __init__(self, gpu: Gpu, capacity: Capacity, vocab: int) -> None:
        self._gpu, self._capacity, self._vocab = gpu, capacity, vocab
        self.text_stride = _text_origin(capacity) + capacity.max_context
        texts, self._drafters, self._biases = map(gpu.allocate, sizes := self.sizes(capacity))
        gpu.zero(texts, sizes[0])  # Whatever the kernel finds there must be a token.
        self._first_text = texts + 4 * _text_origin(capacity)
        self.addresses = {
            "texts": self._first_text,
            "drafters": self._drafters,
            "biases_of_slots": self._biases,
        }
        #: For each slot that has a text, the index at which its prediction starts.
        self._predictions: dict[int, int] = {}
        self._written_biases: dict[int, tuple[tuple[tuple[int, float], ...], int]] = {}

    @staticmethod
    def sizes(capacity: Capacity) -> list[int]:
        text = 4 * (_text_origin(capacity) + capacity.max_context)
        each = (text, DRAFTER.dtype.itemsize, MAX_LOGIT_BIASES * BIAS.dtype.itemsize)
        return [capacity.slots * size for size in each]

    def set_tokens(self, slot: int, tokens: Sequence[int], prediction: Sequence[int]) -> None:
        if len(tokens) > self._capacity.max_context or not 0 <= slot < self._capacity.slots:
            raise ValueError(f"{len(tokens)} tokens in slot {slot} do not fit {self._capacity}.")
        sequence, predicted = self._checked(tokens), self._checked(prediction)[: self._capacity.max_context]
        tail = sequence[-LONGEST_MATCH:]
        self._predictions[slot] = start = -1 - len(predicted)
        parts = (np.full(LONGEST_MATCH - len(tail), _PADDING), tail, predicted, [_GAP], sequence)
        first = slot * self.text_stride + start - LONGEST_MATCH
        self._gpu.write(self._first_text + 4 * first, np.concatenate(parts, dtype=np.int32))
        drafter = np.zeros((), DRAFTER.dtype)
        drafter["cursor"] = start if len(prediction) else _NOWHERE
        self._gpu.write(self._drafters + slot * drafter.nbytes, drafter)

    def options(self, slot: int, s: Sampling, cached_end: int) -> tuple[Any, ...]:
        """An Options struct, for a slot whose pages end at position `cached_end`."""
        if s.reads_history and slot not in self._predictions:
            raise ValueError(f"Slot {slot} needs set_tokens before it can sample with {s}.")
        search_from = self._predictions[slot] if s.predicted and s.drafts else 1
        return options(s, self._vocab, self._write_biases(slot, s.logit_bias), search_from, cached_end)

    def _write_biases(self, slot: int, biases: tuple[tuple[int, float], ...]) -> int:
        """Returns how many there are."""
        if not biases:
            return 0
        written, count = self._written_biases.get(slot, ((), 0))
        if biases is not written and biases != written:
            distinct = dict(biases)
            if (count := len(distinct)) > MAX_LOGIT_BIASES:
                raise ValueError(f"{count} logit biases exceed {MAX_LOGIT_BIASES}.")
            self._checked(list(distinct))
            with np.errstate(over="ignore"):
                entries = np.array(list(distinct.items()), BIAS.dtype)
            self._written_biases.pop(slot, None)  # The write may be interrupted.
            self._gpu.write(self._biases + slot * MAX_LOGIT_BIASES * entries.itemsize, entries)
            self._written_biases[slot] = (biases, count)
        return count

    def _checked(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """A request's tokens are an array, which NumPy reads with no Python for each of them."""
        ids = np.asarray(tokens, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._vocab:
            raise ValueError(f"A token lies outside the vocabulary of {self._vocab}.")
        return ids
