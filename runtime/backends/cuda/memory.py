"""How much GPU memory a plan needs, and how many KV pages fit beside it."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import replace

from monokernel.errors import MonokernelError
from monokernel.jit.formats import TILE, UNIT_COLS, ceil_div
from monokernel.jit.plan import Plan
from monokernel.jit.structs import offsets_struct, workspace_structs
from monokernel.jit.wide import RECORD, control_struct, expert_tiles, grouping_struct
from monokernel.limits import MAX_ROWS, PAGE_SIZE, WIDE_TILE, WIDE_TOKENS
from monokernel.runtime.backends.cuda.slots import Slots
from monokernel.runtime.backends.interface import Capacity

#: Left free for the driver's own allocations and rounding.
_HEADROOM = 128 << 20
#: Room for attention's partials, for each token that a wide pass may have. They should stay in an H100's L2.
_PARTIALS_BYTES = 32 << 10


def desktop_bytes(total: int) -> int:
    """What is left for other programs on a card with this much memory: a quarter, from 1 to 4 GiB."""
    return min(max(total // 4, 1 << 30), 4 << 30)


def partials_bytes(plan: Plan, max_context: int) -> int:
    return MAX_ROWS * plan.config.n_heads * plan.splits(max_context) * plan.config.head_dim * 4


def kv_bytes(plan: Plan, capacity: Capacity, pages: int | None = None) -> int:
    """Of both pools, if the first had that many `pages`."""
    sized = replace(capacity, pages=capacity.pages if pages is None else pages, window=plan.config.window)
    return plan.kv_bytes(sized.pages, sized.window_pages)


def working_bytes(plan: Plan, capacity: Capacity) -> int:
    """All but the weights and the KV pages."""
    rope = capacity.max_context * len(plan.rotations) * plan.config.head_dim * 4
    page_table = (1 + any(plan.windowed)) * capacity.slots * ceil_div(capacity.max_context, PAGE_SIZE) * 4
    offsets = plan.config.n_layers * offsets_struct(plan).dtype.itemsize
    workspace = workspace_structs(plan)[1].dtype.itemsize
    slots = sum(Slots.sizes(capacity))
    tables = rope + page_table + offsets
    return workspace + partials_bytes(plan, capacity.max_context) + tables + slots + _HEADROOM


def wide_buffers(plan: Plan, tokens: int) -> dict[str, int]:
    """The bytes of each part of the workspace for passes of up to `tokens`, under its name in the launch."""
    c = plan.config
    queries, chosen = c.n_heads * c.head_dim, plan.experts.k if plan.experts else 0

    def records(cols: int, tiles: int = tokens // WIDE_TILE) -> int:
        return tiles * ceil_div(cols, UNIT_COLS) * RECORD.dtype.itemsize

    routed = {
        "grouping": grouping_struct(plan).dtype.itemsize,
        "grouped": records(c.hidden, expert_tiles(plan, tokens)),
    }
    logits, outputs = WIDE_TILE * ceil_div(c.vocab, TILE) * TILE * 4, tokens * chosen * c.hidden * 4
    return (routed if plan.experts else {}) | {
        "control": control_struct(plan).dtype.itemsize,
        "normed": records(c.hidden),
        "attended": records(queries),
        "gated": records(c.ffn, expert_tiles(plan, tokens)),
        "residual": tokens * c.hidden * 4,
        "squares": tokens * ceil_div(c.hidden, UNIT_COLS) * 16,
        "queries": tokens * queries * 2,
        "scratch": max(logits, outputs, tokens * _PARTIALS_BYTES),
    }


def wide_bytes(plan: Plan, tokens: int = WIDE_TOKENS) -> int:
    """With the table of the weights' places."""
    cols = UNIT_COLS * plan.tuning.warps
    rounds = (m.experts * ceil_div(m.rows, TILE) * ceil_div(m.cols, cols) for m in plan.matrices)
    return sum(wide_buffers(plan, tokens).values()) + 8 * (len(plan.matrices) + sum(rounds))


def _wide_tokens(plan: Plan, capacity: Capacity, spare: int, card: str) -> int:
    """The largest pass whose workspace fits in `spare` bytes, or 0."""
    if capacity.prefill == "steps":
        return 0
    tokens = WIDE_TOKENS
    while tokens >= WIDE_TILE and wide_bytes(plan, tokens) > spare:
        tokens //= 2
    if tokens < WIDE_TILE and capacity.prefill == "wide":
        raise MonokernelError(
            f"Wide prefill needs at least {wide_bytes(plan, WIDE_TILE) / 2**20:,.0f} MiB, and the {card} has "
            f"{spare / 2**20:,.0f} MiB free beside this model and its KV. Use --prefill auto, or "
            "free some GPU memory."
        )
    return tokens if tokens >= WIDE_TILE else 0


def fit(
    plan: Plan, capacity: Capacity, staging: int, free: int, total: int, card: str
) -> tuple[Capacity, int]:
    """`capacity` with the pages that its `sizing` gives, and the most tokens in a wide pass, which may be 0.

    Refuses when not even one full context fits. The wide workspace takes only what that can spare.
    """
    working = working_bytes(plan, capacity)
    room = free - plan.weight_bytes - working
    kv = kv_bytes(plan, capacity, min(capacity.pages, ceil_div(capacity.max_context, PAGE_SIZE)))
    asked = kv_bytes(plan, capacity)

    def pages_within(size: int) -> int:
        return bisect_right(range(capacity.pages), size, key=lambda less: kv_bytes(plan, capacity, less + 1))

    if room < max(kv, staging):  # The staging buffer is freed before the pages are allocated.
        fixed = plan.weight_bytes + staging + working_bytes(plan, replace(capacity, max_context=PAGE_SIZE))
        remedy = "a shorter context" if fixed <= free else "a smaller model"
        raise MonokernelError(
            f"This model does not fit on the {card}, which has {free / 2**20:,.0f} MiB free. It needs "
            f"{plan.weight_bytes / 2**20:,.0f} MiB for weights, {kv / 2**20:,.0f} MiB for the KV of one "
            f"{capacity.max_context:,}-token context and {(working + max(0, staging - kv)) / 2**20:,.0f} MiB "
            f"of working memory. Choose {remedy}, or free some GPU memory."
        )
    if capacity.sizing == "exact" and (most := pages_within(room)) < capacity.pages:
        raise MonokernelError(
            f"A KV pool of {capacity.pages * PAGE_SIZE:,} tokens takes "
            f"{asked / 2**20:,.0f} MiB, and the {card} has {room / 2**20:,.0f} "
            f"MiB free beside this model. Lower kv_tokens (--kv-tokens) to {most * PAGE_SIZE:,} or less, or "
            "free some GPU memory."
        )
    needed = asked if capacity.sizing == "exact" else kv
    if tokens := _wide_tokens(plan, capacity, room - needed, card):
        room -= wide_bytes(plan, tokens)
    if capacity.sizing == "leave room":
        room = max(kv, room - desktop_bytes(total))
    return replace(capacity, pages=pages_within(room)), tokens
