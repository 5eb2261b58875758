"""The structs and enums that host and kernel share. Each is defined here once, and the C++ is generated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from monokernel.kernel.formats import TILE, UNIT_COLS, ceil_div
from monokernel.kernel.plan import WARPS, Plan
from monokernel.limits import MAX_BURST, MAX_END_TOKENS, MAX_ROWS

Mode = IntEnum("Mode", "SILENT GREEDY UNFILTERED FILTERED", start=0)
Wait = IntEnum("Wait", "WAIT_BARRIER WAIT_WEIGHTS WAIT_RING WAIT_ACTIVATIONS WAIT_QKV WAIT_PARTIALS", start=1)
Stage = IntEnum(
    "Stage",
    "STAGE_QKV STAGE_ATTEND STAGE_MERGE STAGE_OUTPUT STAGE_GATE_UP STAGE_DOWN STAGE_HEAD STAGE_SAMPLE",
    start=0,
)
Moment = IntEnum("Moment", "BEGIN RECEIVED COMPUTED END", start=0)

_SCALARS = {"int": "i4", "u32": "u4", "u64": "u8", "float": "f4", "uint2": "2u4", "uint4": "4u4"}
#: Fields this large start a cache line of their own.
_LINE = 128


class Struct:
    """A C++ struct and the NumPy dtype with its layout, from declarations such as "float x[16][4]"."""

    name: str
    dtype: np.dtype[np.void]

    def __init__(self, name: str, *fields: str, uses: Sequence[Struct] = (), spread: bool = False) -> None:
        """`spread` starts every field on a cache line."""
        known = {**{c: np.dtype(code) for c, code in _SCALARS.items()}, **{s.name: s.dtype for s in uses}}
        names, formats, offsets, end = [], [], [], 0
        for field in fields:
            kind, declarator = field.rsplit(" ", 1)
            base = np.dtype("u8") if kind.endswith("*") else known[kind]
            dtype = np.dtype((base, tuple(int(n) for n in re.findall(r"\[(\d+)]", declarator))))
            alignment = _LINE if spread else min(base.itemsize, 8)
            names.append(declarator.partition("[")[0])
            formats.append(dtype)
            offsets.append(ceil_div(end, alignment) * alignment)
            end = offsets[-1] + dtype.itemsize
        alignment = _LINE if spread else 8
        size = ceil_div(end, alignment) * alignment
        self.name = name
        self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
        prefix = f"alignas({_LINE}) " if spread else ""
        self.source = "\n".join(
            [
                f"struct alignas({alignment}) {name} {{",
                *(f"  {prefix}{field};" for field in fields),
                "};",
                f"static_assert(sizeof({name}) == {size});",
            ]
        )

    def offset(self, field: str) -> int:
        assert self.dtype.fields is not None
        return int(self.dtype.fields[field][1])


def enum_source(enum: type[IntEnum]) -> str:
    members = ", ".join(f"k{m.name.title().replace('_', '')} = {m.value}" for m in enum)
    return f"enum {enum.__name__} {{ {members} }};"


ROW_ARGS = Struct(
    "RowArgs",
    "u64 seed",
    "int slot",
    "int position",
    "int token",
    "u32 mode",
    "u32 stops_at_end",
    "u32 top_k",
    "float inverse_temperature",
    "float top_p",
    "float log_min_p",
)
#: Stretches of attention splits that several of a launch's rows share, each with a bit for every such row,
#: and for each row the first split that is its slot's alone.
SHARING = Struct(
    "Sharing",
    f"u32 begin[{MAX_ROWS}]",
    f"u32 end[{MAX_ROWS}]",
    f"u32 readers[{MAX_ROWS}]",
    f"u32 own[{MAX_ROWS}]",
)
TAPE_SPAN = Struct("TapeSpan", "u64 start", "u64 layer_bytes", "u64 bytes")
#: What one launch leaves for the next.
COUNTERS = Struct("Counters", "u32 epoch", "u32 barriers")
#: In mapped host memory. The host writes `stop`, a launch's id; the kernel writes the rest.
MAILBOX = Struct("Mailbox", "u64 stuck", "u32 stop", f"u64 tokens[{MAX_BURST}][{MAX_ROWS}]", spread=True)
LAUNCH = Struct(
    "Launch",
    "const u8* tape",
    "const TapeSpan* spans",
    "const u32* matrices",
    "const u8* embedding",
    "const float* norms",
    "const float2* head_norms",
    "const float* biases",
    "const float2* rope",
    "const u32* page_table",
    "uint4* kv",
    "uint4* partials",
    "Workspace* workspace",
    "Mailbox* mailbox",
    "Trace* trace",
    "u32 pages",
    "u32 pages_per_slot",
    "u32 max_splits",
    "u32 poll_limit",
    f"int end_tokens[{MAX_END_TOKENS}]",
    "u32 id",
    "int n_rows",
    "int steps",
    "u32 head",
    "u32 any_filter",
    "Sharing sharing",
    f"RowArgs rows[{MAX_ROWS}]",
    uses=[ROW_ARGS, SHARING],
)
REPACK = Struct(
    "Repack",
    "const u8* source",
    "u8* tape",
    "const u64* places",
    "u32* entry",
    "int rows",
    "int cols",
    "u32 type",
)


def block_cells(plan: Plan) -> int:
    """Maxima that each block reports for a row: enough for about 128 in all, which bound top-k from below."""
    return next((cells for cells in (1, 2, 4, 8) if cells * plan.blocks >= 128), TILE)


def workspace_structs(plan: Plan) -> tuple[Struct, Struct]:
    """Stream and Workspace: all that blocks pass to each other, but for attention's partials."""
    c = plan.config

    def padded(cols: int) -> int:
        return MAX_ROWS * ceil_div(cols, UNIT_COLS) * UNIT_COLS

    vocab = ceil_div(c.vocab, TILE) * TILE
    stream = Struct(
        "Stream",
        f"uint4 words[{padded(c.hidden) // 8}]",
        f"u32 squares[{padded(c.hidden) // TILE}]",
        spread=True,
    )
    return stream, Struct(
        "Workspace",
        "u32 barrier",
        "Counters counters",
        "u32 stop[2]",
        f"u32 announced[3][{WARPS}][{_LINE // 4 * 8}]",
        "Stream streams[2]",
        f"uint4 attended[{padded(c.n_heads * c.head_dim) // 8}]",
        f"uint4 gated[{padded(c.ffn) // 8}]",
        f"u64 qkv[{MAX_ROWS * (c.n_heads + 2 * c.n_kv_heads) * c.head_dim}]",
        f"float residual[{MAX_ROWS * c.hidden}]",
        f"u64 cells[2][{MAX_ROWS}][{plan.blocks * block_cells(plan)}]",
        f"u32 listed[{MAX_ROWS}]",
        f"u64 other_mass[{MAX_ROWS}]",
        f"int drawn[{MAX_ROWS}]",
        f"float logits[{MAX_ROWS}][{vocab}]",
        f"uint2 candidates[{MAX_ROWS}][{vocab}]",
        uses=[COUNTERS, stream],
        spread=True,
    )


def declarations(plan: Plan) -> list[str]:
    """The C++ of everything here that the decode kernel uses."""
    structs = [
        ROW_ARGS,
        SHARING,
        TAPE_SPAN,
        COUNTERS,
        MAILBOX,
        *workspace_structs(plan),
        trace_struct(plan),
        LAUNCH,
    ]
    return [*map(enum_source, (Mode, Wait, Stage, Moment)), *(struct.source for struct in structs)]


def trace_struct(plan: Plan) -> Struct:
    """One block's stamps."""
    return Struct("Trace", f"u32 ns[{plan.config.n_layers}][{len(Stage)}][{len(Moment)}][{WARPS}]")
