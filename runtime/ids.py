"""Token ids as the host keeps them: in arrays, which the garbage collector need not walk as it does lists."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from monokernel.runtime import checks


def packed(ids: Iterable[int] = ()) -> array[int]:
    """A copy of ids that are known to be valid."""
    return array("I", ids)


def checked_ids(tokens: list[Any], vocab: int) -> array[int]:
    if list(map(type, tokens)).count(int) == len(tokens):
        with suppress(OverflowError):
            if np.asarray(ids := packed(tokens)).max(initial=0) < vocab:
                return ids
    return packed(checks.integer(f"The token id at index {i}", t, 0, vocab - 1) for i, t in enumerate(tokens))
