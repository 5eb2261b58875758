"""What is fixed when the wide prefill kernel is compiled: its structs, shared memory and config.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from monokernel.jit import header, structs
from monokernel.jit.formats import TILE, ceil_div
from monokernel.jit.plan import Plan
from monokernel.jit.structs import Struct
from monokernel.limits import MAX_SLOTS, PAGE_SIZE, WIDE_TILE, WIDE_TOKENS

WARPS = 8
THREADS = 32 * WARPS
#: The outputs in a block's tile, and the queries in its share of attention.
TILE_SIZES = (256, 128, 64)
BLOCK_QUERIES = 16 * WARPS

#: A layer's four in their order, and then the others.
ProjectionKind = IntEnum("ProjectionKind", "QKV ATTENTION_OUTPUT GATE_UP DOWN HEAD ROUTER", start=0)

#: One tile of rows by one unit of a projection's input (csrc/prefill/input.cuh).
RECORD = Struct(
    "Record",
    f"u32 packets[8][{WIDE_TILE // 8}][4][32]",
    f"u32 means[{WIDE_TILE}][4]",
    "u64 huge_rows",
    spread=True,
)
SPAN = Struct("Span", "u32 slot", "u32 position", "u32 first_row", "u32 rows")
#: Some of a span's queries for one KV head, and how many splits the blocks before it in the list read.
QUERY_BLOCK = Struct("QueryBlock", "u32 span", "u32 first_query", "u32 splits_before")
_GROUPING_PARTS = (
    # One of a row's experts; and one of an expert's rows, as the index of that choice among all.
    Struct("Choice", "u32 expert", "float weight"),
    Struct("Member", "u32 choice", "float weight"),
    # Some of one expert's members, from its `first` on.
    Struct("ExpertTile", "u32 expert", "u32 first", "u32 rows"),
)
#: A KV head has at most eight query heads, and each span's last block may be short.
_MOST_QUERY_BLOCKS = WIDE_TOKENS * 8 // BLOCK_QUERIES + MAX_SLOTS
LAUNCH = Struct(
    "Launch",
    "const u8* tape",
    "const u64* places",  # For each matrix where its entries begin, and then those: see `Tapes.round_places`.
    *structs.MODEL_FIELDS,
    "Mailbox* mailbox",
    "Control* control",
    "Record* normed",
    "Record* attended",
    "Record* gated",
    "float4* residual",
    "float* squares",
    "uint4* queries",
    "u8* scratch",  # Attention's partials, or a tile of logits.
    "u32 pages",
    "u32 pages_per_slot",
    "u32 poll_limit",
    "u32 id",
    "u32 pass",
    "u32 rows",
    # It runs the projections from `first` up to `end`, and tells the host as it begins `reports_at`.
    "u32 first",
    "u32 end",
    "u32 reports_at",
    "u32 first_row_tile",
    "u32 row_tiles",
    f"u32 tile_sizes[{len(ProjectionKind)}]",
    # Attention: the blocks that share a query block's splits, the KV heads in a round, and all splits of one.
    "u32 parts",
    "u32 round_heads",
    "u32 block_splits",
    "u32 n_spans",
    "u32 n_query_blocks",
    f"Span live_spans[{MAX_SLOTS}]",
    f"QueryBlock query_blocks[{_MOST_QUERY_BLOCKS}]",
    *structs.RARE_FIELDS,
    "Grouping* grouping",
    "Record* grouped",
    uses=[SPAN, QUERY_BLOCK],
)


def has_wgmma(plan: Plan) -> bool:
    return plan.arch == 90


def control_struct(plan: Plan) -> Struct:
    """The grid barrier, and for each projection's input the last pass in which it had a huge packet."""
    huge = f"u32 huge[{4 * plan.config.n_layers + 2}]"
    return Struct("Control", "u32 barrier", f"u32 arrivals[{plan.blocks}]", huge, spread=True)


def expert_tiles(plan: Plan, rows: int) -> int:
    """The most tiles that so many rows fill once they are grouped by expert. Without experts, their own."""
    if not (experts := plan.experts):
        return ceil_div(rows, WIDE_TILE)
    pairs = rows * experts.k
    return (pairs + min(pairs, experts.count) * (WIDE_TILE - 1)) // WIDE_TILE


def grouping_struct(plan: Plan) -> Struct:
    """A layer's routing (csrc/prefill/grouping.cuh)."""
    count, k, rows = (plan.experts.count, plan.experts.k, WIDE_TOKENS) if plan.experts else (1, 1, 1)
    return Struct(
        "Grouping",
        f"u32 counts[{count}]",
        "u32 n_tiles",
        f"ExpertTile tiles[{expert_tiles(plan, rows)}]",
        f"Member members[{count}][{rows}]",
        f"Choice choices[{rows}][{k}]",
        f"float scores[{rows}][{ceil_div(count, TILE) * TILE}]",
        uses=_GROUPING_PARTS,
        spread=True,
    )


def partial_struct(plan: Plan) -> Struct:
    """One split's result for a warp's 16 queries."""
    values = f"uint4 values[{plan.config.head_dim // 16}][32]"
    return Struct("Partial", values, "float2 log_weights[8]", spread=True)


@dataclass(frozen=True, slots=True)
class Ring:
    """The slots of shared memory through which a projection's input passes (csrc/prefill/pipeline.cuh)."""

    slots: int
    groups: int
    #: With the tile's sums, which take its place on sm_75.
    shared_bytes: int


def ring_of(plan: Plan) -> Ring:
    sums = WIDE_TILE * TILE_SIZES[0] * 4
    if plan.arch < 80:
        return Ring(2, 2, sums)
    large, small = (
        Ring(slots, groups, sums + slots * WIDE_TILE * (64 * groups + 16))
        for slots, groups in ((3, 8), (2, 4))
    )
    return large if large.shared_bytes <= plan.shared_limit else small


def wide_header(plan: Plan, *, wgmma: bool = False, lean: int = 0) -> str:
    """Of the tuning, only the order of sums counts. A `lean` build has fewer loads in flight."""
    t, ring = plan.tuning, ring_of(plan)
    lean = lean or plan.arch < 80  # It holds the next slot in registers, and would spill.
    constants: dict[str, float] = {
        **header.model_constants(plan),
        "WeightTypes": header.type_set(m.type for m in plan.matrices),
        "Wgmma": wgmma,
        "Lean": bool(lean),
        "Rows": WIDE_TILE,
        "PageSize": PAGE_SIZE,
        "Split": t.split,
        "Q8": plan.kv_type == "q8",
        "Blocks": plan.blocks,
        "Warps": WARPS,
        "Chains": t.warps,
        "Slots": ring.slots,
        "SlotGroups": ring.groups,
        "SharedBytes": ring.shared_bytes,
    }
    # For weights in flight, with one tile of 16 outputs in a warp and with two. `wgmma` holds no input.
    registers = (32, 0 if lean else 16 if wgmma else 8)
    enums = (ProjectionKind, structs.TokenBits, structs.Wait)
    sized = (control_struct(plan), partial_struct(plan), grouping_struct(plan))
    own = (RECORD, SPAN, QUERY_BLOCK, *_GROUPING_PARTS, structs.MAILBOX, *sized, LAUNCH)
    declarations = [
        f"constexpr int kWeightRegisters[] = {{{', '.join(map(str, registers))}}};",
        *header.model_tables(plan),
        *map(structs.enum_source, enums),
        *(struct.source for struct in own),
    ]
    return header.config(constants, ["#define TURING_MMA"] * t.turing_mma + declarations)
