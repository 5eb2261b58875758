"""Perplexity by llama-perplexity's method, so that the two tools' figures can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monokernel.errors import MonokernelError
from monokernel.runtime.engine import Engine


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float
    standard_error: float
    chunks: int
    scored_tokens: int


def split_chunks(tokens: list[int], size: int, bos: int | None) -> list[list[int]]:
    """Cut a text's tokens into whole chunks. On a model that wants a BOS, it replaces each first token."""
    if len(tokens) < size:
        raise MonokernelError(
            f"The text has {len(tokens):,} tokens, fewer than one chunk of {size:,}. Use a longer text or "
            "a smaller -c."
        )
    chunks = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    return chunks if bos is None else [[bos, *chunk[1:]] for chunk in chunks]


def measure(engine: Engine, chunks: list[list[int]]) -> Iterator[Perplexity]:
    """The estimate after each chunk. A chunk's first half is only context; the rest is scored."""
    count, total, squares = 0, 0.0, 0.0
    for done, chunk in enumerate(chunks, 1):
        loss = -engine.log_probs(chunk, start=len(chunk) // 2 + 1)
        count, total, squares = count + len(loss), total + loss.sum(), squares + float(loss @ loss)
        mean = total / count
        variance = max(squares / count - mean**2, 0)
        perplexity = float(np.exp(mean))
        yield Perplexity(perplexity, perplexity * float(np.sqrt(variance / max(count - 1, 1))), done, count)
