"""Puts a model on the GPU: matrices repacked onto the blocks' tapes, and the small tables beside them."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.compiler import compile_repack
from monokernel.jit.formats import TYPE_NUMBERS, ceil_div
from monokernel.jit.plan import Plan
from monokernel.jit.structs import REPACK, TAPE_SPAN, offsets_struct
from monokernel.jit.tape import Tapes
from monokernel.loader.models.source import Vector
from monokernel.loader.models.weights import Matrix, Weights
from monokernel.progress import progress_if_slow
from monokernel.runtime.backends.cuda.driver import Gpu

_THREADS = 128
#: A matrix's least table entry (csrc/gemm/unit.cuh), so that an all-zero matrix has a finite gain.
_SMALLEST_PEAK = int(np.float32(2.0**-60).view(np.uint32))


def staging_bytes(weights: Weights, tapes: Tapes) -> int:
    """GPU memory that is needed only during the upload."""
    return max(_source(m).size for m in weights.matrices if m is not weights.embedding) + _places_bytes(tapes)


def _source(matrix: Matrix) -> NDArray[np.uint8]:
    """The bytes that go to the card for it."""
    return matrix.data if matrix.stock is None else matrix.stock


def _places_bytes(tapes: Tapes) -> int:
    return max(places.nbytes * len(shifts) for places, shifts in zip(tapes.places, tapes.shifts, strict=True))


def upload_weights(gpu: Gpu, weights: Weights, plan: Plan, tapes: Tapes, max_context: int) -> dict[str, int]:
    """Returns device addresses, under their names in the Launch struct."""
    spans = np.zeros(plan.blocks, TAPE_SPAN.dtype)
    spans["start"], spans["layer_bytes"], spans["bytes"] = tapes.starts, tapes.layer_bytes, tapes.step_bytes
    entries = np.array([_SMALLEST_PEAK | TYPE_NUMBERS[m.type] for m in plan.matrices], np.uint32)
    order = plan.layer.mixer.rope.in_pairs(plan.config.head_dim)  # In which the kernel holds a head.
    norms = [*_vectors(weights, "attn_norm", "ffn_norm"), weights.final_norm]
    head_norms = [vector[order] for vector in _vectors(weights, "attn_q_norm", "attn_k_norm")]
    biases = _vectors(weights, "attn_q.bias", "attn_k.bias", "attn_v.bias")
    addresses = {
        "tape": gpu.allocate(tapes.total_bytes),
        "spans": gpu.upload(spans),
        "segments": gpu.upload(np.ascontiguousarray(tapes.segments)),
        "offsets": gpu.upload(_offsets(weights, plan)),
        "matrices": gpu.upload(entries),
        "embedding": gpu.upload(weights.embedding.data),
        "norms": gpu.upload(_joined(norms)),
        "head_norms": gpu.upload(_joined(head_norms)),
        "biases": gpu.upload(_joined(biases)),
        "rope": gpu.upload(_rope_table(plan, max_context)),
    }
    gpu.zero(addresses["tape"], tapes.total_bytes)  # The feed also copies the gaps between tapes.
    _repack(gpu, weights, plan, tapes, addresses)
    return addresses


def _repack(gpu: Gpu, weights: Weights, plan: Plan, tapes: Tapes, addresses: dict[str, int]) -> None:
    cubin = compile_repack({m.type for m in plan.matrices}, plan.arch).cubin
    measure, repack = (gpu.load(cubin, name, _THREADS) for name in ("measure", "repack"))
    places = gpu.allocate(staging_bytes(weights, tapes))
    staging, staged = places + _places_bytes(tapes), None
    matrices = weights.matrices
    # Those of one stock follow each other, and the rest keep the order of the file.
    order = sorted(enumerate(matrices), key=lambda item: id(item[1].stock))
    with progress_if_slow("Uploading weights", sum(m.data.size for m in matrices)) as advance:
        for index, matrix in order:
            source = addresses["embedding"]
            if matrix is not weights.embedding:
                if staged is not _source(matrix):
                    gpu.write(staging, staged := _source(matrix))
                source = staging + matrix.data.ctypes.data - _source(matrix).ctypes.data
            gpu.write(places, unit_places := tapes.all_places(index))
            entry = addresses["matrices"] + 4 * index
            fields = (
                source,
                addresses["tape"],
                places,
                entry,
                matrix.rows,
                matrix.cols,
                TYPE_NUMBERS[matrix.type],
            )
            job = np.array([fields], REPACK.dtype)
            measure.launch(min(4 * gpu.sms, ceil_div(unit_places.size, 4)), job.ctypes.data)
            repack.launch(ceil_div(unit_places.size, _THREADS // 32), job.ctypes.data)
            advance(matrix.data.size)
        gpu.free(places)


def _offsets(weights: Weights, plan: Plan) -> NDArray[np.void]:
    added = plan.layer.residual_scale
    fields = {
        "sinks": ("attn_sinks", math.log2(math.e)),
        "output": ("attn_output.bias", added),
        "router": ("ffn_gate_inp.bias", 1),
        "gate": ("ffn_gate_exps.bias", 1),
        "up": ("ffn_up_exps.bias", 1),
        "down": ("ffn_down_exps.bias", added),
    }
    table = np.zeros(len(weights.layers), offsets_struct(plan).dtype)
    for field, (role, factor) in fields.items():
        for index, vector in enumerate(_vectors(weights, role)):
            table[field][index] = vector * factor
    return table


def _joined(vectors: list[Vector]) -> Vector:
    return np.concatenate([np.zeros(0, np.float32), *vectors], dtype=np.float32)


def _vectors(weights: Weights, *roles: str) -> list[Vector]:
    return [layer.vectors[role] for layer in weights.layers for role in roles if role in layer.vectors]


def _rope_table(plan: Plan, context: int) -> NDArray[np.float32]:
    """[position, rotation, pair, (cos, sin)], computed in float64. A query's gain is in its rotation."""
    positions, head_dim = np.arange(context), plan.config.head_dim
    table = np.empty((context, len(plan.rotations), head_dim // 2, 2), np.float32)
    for index, (rope, gain) in enumerate(plan.rotations):
        table[:, index] = rope.turns(positions, head_dim) * (gain.at(positions)[:, None, None] if gain else 1)
    return table
