"""Writes config.cuh, which specialises the CUDA sources for one plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from monokernel.jit import structs
from monokernel.jit.formats import TYPE_NUMBERS, UNIT_BYTES
from monokernel.jit.plan import Plan
from monokernel.limits import PAGE_SIZE


def header_of(declarations: Iterable[str]) -> str:
    return "\n".join(["#pragma once", '#include "common/types.cuh"', "namespace mk {", *declarations, "}\n"])


def repack_header(types: Iterable[str]) -> str:
    return config({"AllTypes": type_set(types)}, [structs.REPACK.source])


def kernel_header(
    plan: Plan, rows: int, *, lean: int = 0, guided: bool = False, extra: Sequence[str] = ()
) -> str:
    """A `lean` build waits for less at a time, which takes fewer registers and gives the same bits.

    At 1 it holds less of a projection's input. At 2, attention's keys and values take turns as well.
    Only a `guided` build takes guided rows.
    `extra` has the declarations of a probe that is compiled with the kernel's configuration.
    """
    t, (producer_registers, registers) = plan.tuning, plan.role_registers
    constants: dict[str, float] = {
        **model_constants(plan),
        "Rows": rows,
        "Guided": guided,
        "Lean": lean > 0,
        "PageSize": PAGE_SIZE,
        "Split": t.split,
        "Q8": plan.kv_type == "q8",
        "Blocks": plan.blocks,
        "BlockMaxima": structs.block_maxima(plan),
        "Warps": t.warps,
        "SharedBytes": plan.shared_bytes,
        # A unit's input takes four registers for each row, and the rest of the product loop about 72.
        "HeldUnits": 1 if lean else max(1, (registers - 72) // (4 * rows)),
        "KvRegisters": (registers - 64, registers - 96, 0)[lean],
        # For the input and the units that are decoded early.
        "EarlyRegisters": max(96, registers - 56) if t.lend_registers and not lean else 96,
        "LentRegisters": t.lend_registers,
        "ProducerRegisters": producer_registers,
        "ConsumerRegisters": registers,
        "HeldVectors": 2 if lean else 4,
        "Tagged": t.tagged,
        "ChunkBytes": t.chunk_bytes,
        "ProducerWarps": t.depth,
        "DecodeEarly": t.decode_early,
        "PassTiles": t.pass_tiles,
        "PollPause": t.poll_pause,
        "MergeLate": t.merge_late,
        "WeightsAhead": t.weights_ahead,
        "KvPrefetch": t.kv_prefetch,
        "Copies": t.copies,
        "Trace": t.trace,
    }
    declarations = [*model_tables(plan), *structs.declarations(plan), *extra]
    macros = ["#define TURING_MMA"] * t.turing_mma + ["#define LENT_REGISTERS"] * t.lend_registers
    return config(constants, macros + declarations)


def model_constants(plan: Plan) -> dict[str, float]:
    c, attention, experts = plan.config, plan.layer.mixer, plan.experts
    clamp = experts and experts.clamp
    types: dict[str, list[str]] = {}
    for projection in plan.projections:
        types.setdefault(f"{_camel(projection.name)}Types", []).extend(m.type for m in projection.matrices)
    types.setdefault("RouterTypes", types["GateUpTypes"])
    return {
        "Layers": c.n_layers,
        "Hidden": c.hidden,
        "Vocab": c.vocab,
        "RmsEps": float(c.rms_eps),
        "EmbeddingScale": float(c.embedding_scale),
        "ResidualScale": float(plan.layer.residual_scale),
        "LogitScale": float(c.logit_scale),
        "Ffn": plan.layer.feed_forward.width,
        "Routed": bool(experts),
        "Experts": experts.count if experts else 1,
        "Chosen": experts.k if experts else 1,
        "ExpertBias": bool(experts and experts.biased),
        "ClampLimit": float(clamp.limit if clamp else 0),
        "GateSlope": float(clamp.slope if clamp else 1),
        "Heads": attention.heads,
        "KvHeads": attention.kv_heads,
        "HeadDim": attention.head_dim,
        "ScoreScale": math.log2(math.e) * attention.score_scale,
        "RopeHalves": attention.rope.pairs == "halves",
        "RopePairs": len(attention.rope.frequencies),
        "Rotations": len(plan.rotations),
        "QkNorm": attention.qk_norm,
        "QkvBias": attention.qkv_bias,
        "OutputBias": attention.output_bias,
        "Sinks": attention.sinks,
        "Window": c.window,
        "EmbeddingType": TYPE_NUMBERS[plan.embedding_type],
        **{name: type_set(used) for name, used in types.items()},
        "LargestUnit": max(UNIT_BYTES[m.type] for m in plan.matrices),
    }


def model_tables(plan: Plan) -> list[str]:
    """A layer's matrices in their order, the rotation of each layer's queries and keys, and the windows."""
    roles = (role for projection in plan.layer.projections for stack in projection.stacks for role in stack)
    names = (role.removesuffix("_exps") for role in roles)
    windows = accumulate(plan.windowed, initial=0)
    rotations = map(plan.rotations.index, plan.layer_rotations)
    return [
        f"enum MatrixRole {{ {''.join(f'k{_camel(role)}, ' for role in names)}kRoles }};",
        f"__constant__ constexpr u8 kRotationOf[kLayers][2] = {{{', '.join(map(str, rotations))}}};",
        f"__constant__ constexpr u16 kWindowsBefore[kLayers + 1] = {{{', '.join(map(str, windows))}}};",
        structs.offsets_struct(plan).source,
    ]


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def type_set(types: Iterable[str]) -> int:
    return sum(1 << TYPE_NUMBERS[name] for name in set(types))


def config(constants: Mapping[str, float], declarations: list[str]) -> str:
    lines = []
    for name, value in {**TYPE_NUMBERS, "Types": len(TYPE_NUMBERS), **constants}.items():
        lines.append(f"constexpr {type(value).__name__} k{name} = {str(value).lower()};")
    lines.append(f"constexpr int kUnitBytes[] = {{{', '.join(map(str, UNIT_BYTES.values()))}}};")
    return header_of([*lines, *declarations])
