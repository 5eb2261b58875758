"""The sampler in NumPy: the specification that the kernel's sampler is tested against."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monokernel.runtime.backends.interface import NON_FINITE, Logprobs, Sampling

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
#: Bias and penalties leave a logit within this, so that an infinite bias bans or forces a token.
_LARGEST_LOGIT = 1e30


@np.errstate(over="ignore")
def adjust(logits: NDArray[np.float32], sampling: Sampling, history: Sequence[int]) -> NDArray[np.float32]:
    """The logits after bias and penalties. `history` is the sequence, up to and with the row's own token."""
    x = logits.copy()
    for token, bias in dict(sampling.logit_bias).items():
        x[token] += np.float32(bias)
    if sampling.repeat_penalty != 1:
        recent = list(set(history[max(0, len(history) - sampling.repeat_window) :]))
        x[recent] *= np.where(x[recent] > 0, 1 / sampling.repeat_penalty, sampling.repeat_penalty).astype(
            "f4"
        )
    if sampling.presence_penalty or sampling.frequency_penalty:
        said, times = np.unique(np.array(history[sampling.reply_start :], np.intp), return_counts=True)
        once, each_time = np.float32(sampling.presence_penalty), np.float32(sampling.frequency_penalty)
        x[said] -= (once + each_time * times).astype(np.float32)
    return np.asarray(x.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))


def distribution(logits: NDArray[np.float32], sampling: Sampling) -> NDArray[np.float64]:
    """The probability with which `sample` picks each token; zero for those that a filter drops."""
    if sampling.temperature == 0:
        return np.asarray(np.arange(len(logits)) == logits.argmax(), np.float64)
    # Each token's probability relative to the likeliest one. The filters only ever raise a floor
    # on the logit, which is why they keep ties.
    with np.errstate(over="ignore"):
        weight = np.exp((logits.astype(np.float64) - float(logits.max())) / sampling.temperature)
    if 0 < sampling.top_k < len(logits):
        weight[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        descending = np.sort(weight[weight > 0])[::-1]
        mass = np.cumsum(descending)
        weight[weight < descending[np.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
    weight[weight < sampling.min_p] = 0
    return np.asarray(weight / weight.sum())


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """The noise of each of `tokens`: a function of the seed, the position and the token alone."""
    key = _mix(np.array([seed], np.uint64) + _GOLDEN * np.array([position + 1], np.uint64))
    bits = _mix(key + _GOLDEN * (tokens + 1).astype(np.uint64)) >> np.uint64(32)
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)))


def allowed_by(mask: NDArray[np.uint32], vocab: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab, bitorder="little").view(np.bool_)


def sample(
    logits: NDArray[np.float32],
    sampling: Sampling,
    position: int,
    history: Sequence[int] = (),
    mask: NDArray[np.uint32] | None = None,
) -> int:
    """The token that the row at `position` picks, or NON_FINITE."""
    if not np.isfinite(logits).all():
        return NON_FINITE
    adjusted = adjust(logits, sampling, history)
    if mask is not None:
        adjusted[~allowed_by(mask, len(logits))] = -np.inf
    probability = distribution(adjusted, sampling)
    kept = np.flatnonzero(probability)
    # log p is logit / temperature less a constant, so both have the same argmax.
    return int(kept[np.argmax(np.log(probability[kept]) + gumbel_noise(sampling.seed, position, kept))])


@np.errstate(all="ignore")
def logprobs(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    """That of `token`, and the `count` highest. Among equals the lowest id comes first."""
    x = logits.astype(np.float64) - logits.max()
    x -= np.log(np.exp(x).sum())
    top = np.argsort(-logits, kind="stable")[:count].tolist() if count else []
    return Logprobs(token, float(x[token]), tuple((other, float(x[other])) for other in top))


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finalizer."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
