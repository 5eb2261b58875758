"""What the first-use check runs on the wide kernel: passes whose bits must be those of steps, and timings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.plan import Plan
from monokernel.jit.wide import TILE_SIZES
from monokernel.limits import MAX_ROWS, PAGE_SIZE, WIDE_TILE
from monokernel.runtime.backends.cuda import trials
from monokernel.runtime.backends.cuda.cuts import Forced
from monokernel.runtime.backends.cuda.executor import Executor
from monokernel.runtime.backends.cuda.step_cost import position_share
from monokernel.runtime.backends.interface import Capacity, Row, Sampling, Slice, Span, Wide

#: Between them they take both mainloops and both forms of attention. The names are part of a verdict's key.
CUTS = {
    "large tiles": Forced(TILE_SIZES[0]),
    "small tiles and spread attention": Forced(TILE_SIZES[-1], parts=3, round_heads=4),
}
#: The page that stays zero.
_BLANK = 2
#: No timing takes much longer than this, unless its first run does.
_TIMING_SECONDS = 0.03
#: Layers in a timed slice: enough to dwarf the launch.
_TIMED_LAYERS = 4


class Seconds(NamedTuple):
    #: A step with one row, and a step of prefill.
    decode: float
    prefill: float
    #: One layer of a wide pass: with one tile of tokens, and for each token more.
    tile: float
    token: float


def capacity_for(plan: Plan, wide: Wide | None = None) -> Capacity:
    return replace(trials.capacity_for(plan), pages=_BLANK + 1, wide=wide)


def _spans(device: Executor) -> list[Span]:
    """A new prompt, and the end of a long one whose context is that page and a blank one, over and over."""
    context = (
        np.random.default_rng(0).choice([0, _BLANK], device.capacity.max_context // PAGE_SIZE - 1).tolist()
    )
    for slot, pages in enumerate(([0], [*context, 1])):
        device.map_pages(slot, 0, pages)
        device.copy_page(_BLANK, slot)
    starts = (0, len(context) * PAGE_SIZE)
    return [
        Span(slot, at, trials.some_tokens(device, at + slot, PAGE_SIZE)) for slot, at in enumerate(starts)
    ]


def stepwise_logits(device: Executor) -> NDArray[np.float32]:
    rows = [row for span in _spans(device) for row in span.rows()]
    return np.concatenate([device.score(rows[at : at + MAX_ROWS]) for at in range(0, len(rows), MAX_ROWS)])


def difference(device: Executor, stepwise: NDArray[np.float32]) -> str | None:
    """A sentence, if a wide pass gives other logits than those."""
    for name, cut in CUTS.items():
        if _wide_logits(device, cut).tobytes() != stepwise.tobytes():
            return f"Its logits with {name} differ from those of steps."
    return None


def _wide_logits(device: Executor, cut: Forced) -> NDArray[np.float32]:
    assert device.wide
    spans, layers, device.wide.forced = _spans(device), device.plan.config.n_layers, cut
    for part in filter(None, (range(layers // 2), range(layers // 2, layers))):
        device.prefill_wide(Slice(spans, part, scored=True)).close()
    logits, device.wide.forced = device.score_wide(0, 2 * PAGE_SIZE), None
    return logits


def time_both(device: Executor) -> Seconds:
    assert device.wide
    prompt = _spans(device)[0]
    layers = range(min(_TIMED_LAYERS, device.plan.config.n_layers))

    def best(launch: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < 5 and sum(times) < _TIMING_SECONDS:
            device.gpu.synchronize()
            began = perf_counter()
            launch()
            device.gpu.synchronize()
            times.append(perf_counter() - began)
        return min(times)

    def layer(tokens: int) -> float:
        """A span that was dropped needs no pages, and goes through every product all the same."""
        spans = [prompt, Span(1, 0, trials.some_tokens(device, 0, tokens - len(prompt.tokens)))]
        return best(lambda: device.prefill_wide(Slice(spans, layers, frozenset({1}), scored=True))) / len(
            layers
        )

    decode = best(lambda: device.decode([Row(0, 0, 0, Sampling())]))
    prefill = best(lambda: device.prefill([Span(0, 0, prompt.tokens[:MAX_ROWS])]))
    tile = layer(WIDE_TILE)
    tiles = min(device.wide.tokens // WIDE_TILE, max(2, int(_TIMING_SECONDS / (tile * len(layers)))))
    # A small model's tiles may all run at once, and then a token's cost is lost in the noise.
    more = (layer(tiles * WIDE_TILE) - tile) / (tiles - 1) if tiles > 1 else tile
    return Seconds(decode, prefill, tile, min(max(more, tile / 100), tile) / WIDE_TILE)


def costs(plan: Plan, seconds: Seconds, tokens: int) -> Wide:
    """For passes of up to `tokens`. Tokens that do not fill a step go free in the one that samples."""
    layers, fixed = plan.config.n_layers, max(seconds.tile - WIDE_TILE * seconds.token, 0.0)
    faster = (
        count
        for count in range(MAX_ROWS, tokens + 1, MAX_ROWS)
        if layers * (fixed + max(count, WIDE_TILE) * seconds.token) < count // MAX_ROWS * seconds.prefill
    )
    position = seconds.token * position_share(plan)
    return Wide(tokens, layers, next(faster, tokens + 1), seconds.decode, fixed, seconds.token, position)
