"""Lays out the tapes: each block's units of weights, in the order that csrc/gemm/mainloop.cuh uses them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.formats import TILE, UNIT_BYTES, ceil_div, unit_quarters
from monokernel.jit.plan import Plan, PlannedProjection

Offsets = NDArray[np.int64]

_ALIGNMENT = 1024


@dataclass(frozen=True, slots=True)
class Tapes:
    #: For each block: where its tape starts, and its length without and with the head.
    starts: Offsets
    layer_bytes: Offsets
    step_bytes: Offsets
    #: For each matrix of the plan, the offset of every unit, as [tile, unit].
    places: list[Offsets]
    #: The size of the allocation. The last chunk of a tape may run past the tape's end.
    total_bytes: int

    def round_places(self, warps: int) -> Offsets:
        """For wide prefill: the index of each matrix's entries, and then those, as [tile, round].

        An entry is the offset of a round's first unit. The round's others follow that one.
        """
        entries = [places[:, ::warps].ravel() for places in self.places]
        starts = np.cumsum([len(entries), *map(len, entries[:-1])])
        return np.concatenate([starts, *entries])


def lay_out(plan: Plan) -> Tapes:
    lengths = np.zeros(plan.blocks, np.int64)
    placed: list[tuple[Offsets, Offsets]] = []
    for projection in plan.projections[:-1]:
        placed += _place_stage(plan, projection, lengths)
    layer_bytes = lengths.copy()
    placed += _place_stage(plan, plan.projections[-1], lengths)

    ends = np.cumsum(-(-lengths // _ALIGNMENT) * _ALIGNMENT)
    starts = np.concatenate([[0], ends[:-1]])
    places = [starts[blocks][:, None] + offsets for blocks, offsets in placed]
    return Tapes(starts, layer_bytes, lengths, places, int(ends[-1]) + plan.tuning.chunk_bytes)


def _place_stage(
    plan: Plan, projection: PlannedProjection, lengths: Offsets
) -> list[tuple[Offsets, Offsets]]:
    """Append one projection to the tapes. Returns each matrix's blocks [tile] and offsets [tile, unit]."""
    shapes = projection.stacks
    unit_bytes = np.stack(
        [np.concatenate([np.full(ceil_div(m.rows, TILE), UNIT_BYTES[m.type]) for m in s]) for s in shapes],
        axis=1,
    )
    tiles, meeting = unit_bytes.shape
    quarters = np.array(unit_quarters(shapes[0][0].cols))
    units, warps = len(quarters), plan.tuning.warps
    per_pass, rounds = plan.tuning.pass_tiles // meeting, ceil_div(units, warps)
    passes = ceil_div(tiles, plan.blocks * per_pass)

    sizes = np.zeros((passes * per_pass * plan.blocks, meeting, rounds * warps), np.int64)
    sizes[:tiles, :, :units] = unit_bytes[:, :, None] * quarters // 4
    # From [pass, tile, block, matrix, round, warp] to [block, pass, round, tile, matrix, warp].
    order = (2, 0, 4, 1, 3, 5)
    in_use_order = sizes.reshape(passes, per_pass, plan.blocks, meeting, rounds, warps).transpose(order)
    ends = lengths[:, None] + np.cumsum(in_use_order.reshape(plan.blocks, -1), axis=1)
    lengths[:] = ends[:, -1]
    offsets = ends.reshape(in_use_order.shape).transpose(np.argsort(order)).reshape(sizes.shape) - sizes

    placed = []
    for m, stack in enumerate(shapes):
        first = 0
        for matrix in stack:
            own = np.arange(first, first + ceil_div(matrix.rows, TILE))
            placed.append((own % plan.blocks, offsets[own, m, :units]))
            first += len(own)
    return placed
