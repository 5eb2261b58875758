"""The forward pass in float32 NumPy, over paged KV. It is the kernel's specification and its oracle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import gguf
import numpy as np
from numpy.typing import NDArray

from monokernel.limits import PAGE_SIZE
from monokernel.loader.models.layers import Attention, Clamp, Experts
from monokernel.loader.models.weights import LayerWeights, Matrix, Weights
from monokernel.runtime.backends.interface import Capacity, Row

Array = NDArray[np.float32]
#: Rows of a matrix that are multiplied by every row of a step while they are in the processor's cache.
_BAND = 32
_UNMAPPED = -1


class ForwardPass:
    """Runs the model on dequantized weights, which take four bytes each.

    KV is rounded as the kernel's is. With `float32_kv` nothing is ever rounded below float32, which gives
    the pass that the kernel's error is measured against.

    BLAS sums in an order that depends on its operands' shapes, so each row has products of its own. A row's
    logits are then the same bits in any step.
    """

    def __init__(self, weights: Weights, capacity: Capacity, *, float32_kv: bool = False) -> None:
        self._weights = weights
        self._config = weights.config.for_context(capacity.max_context)
        self.capacity = replace(capacity, window=self._config.window)
        # These own their memory, since the model's file may change. F32 is dequantized to a view of it.
        self._embedding = weights.embedding.data.copy()
        self._dense = {
            matrix: _dequantize(matrix.data.copy() if matrix.type == "F32" else matrix.data, matrix.type)
            for matrix in weights.matrices
        }
        self._page_table = np.zeros((capacity.slots, -(-capacity.max_context // PAGE_SIZE)), np.intp)
        self._window_table = np.full_like(self._page_table, _UNMAPPED)
        self._q8 = capacity.kv_type == "q8" and not float32_kv
        kv_type = np.float32 if float32_kv else np.float16
        shapes = [(2, PAGE_SIZE, x.mixer.kv_heads, x.mixer.head_dim) for x in self._config.layers]
        #: Each layer's keys and values, by page. A page takes memory in a layer from its first use there.
        self._kv: list[dict[int, NDArray[np.floating]]] = [
            defaultdict(partial(np.zeros, shape, kv_type)) for shape in shapes
        ]

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        table = self._window_table if self._in_window_pool(pages) else self._page_table
        table[slot, first : first + len(pages)] = pages

    def copy_page(self, source: int, target: int) -> None:
        for layer, kv in zip(self._config.layers, self._kv, strict=True):
            if bool(layer.mixer.window) == self._in_window_pool([source]):
                kv[target] = kv[source].copy()

    def score(self, rows: Sequence[Row]) -> Array:
        return self._head(self._forward(rows))

    def close(self) -> None:
        self._dense.clear()
        self._kv.clear()

    def _in_window_pool(self, pages: Sequence[int]) -> bool:
        return bool(self.capacity.window and len(pages) and pages[0] >= self.capacity.pages)

    def _forward(self, rows: Sequence[Row]) -> Array:
        """The residual stream after the last layer, as [rows, hidden]."""
        return self._layers(self._embed(rows), rows, range(self._config.n_layers))

    @np.errstate(all="ignore")  # An overflow is reported through the logits, as on the GPU.
    def _embed(self, rows: Sequence[Row]) -> Array:
        x = _dequantize(self._embedding[[row.token for row in rows]], self._weights.embedding.type)
        return x * self._config.embedding_scale

    @np.errstate(all="ignore")
    def _layers(self, x: Array, rows: Sequence[Row], indices: range) -> Array:
        for index in indices:
            layer, weights = self._config.layers[index], self._weights.layers[index]
            x = x + self._attention(x, rows, index, layer.mixer, weights) * layer.residual_scale
            normed = self._norm(x, weights.vectors["ffn_norm"])
            if isinstance(layer.feed_forward, Experts):
                added = self._experts(normed, rows, index, layer.feed_forward, weights)
            else:
                added = self._feed_forward(normed, weights)
            x = x + added * layer.residual_scale
        return x

    @np.errstate(all="ignore")
    def _head(self, x: Array) -> Array:
        return (
            self._project(self._norm(x, self._weights.final_norm), self._weights.head)
            * self._config.logit_scale
        )

    def _feed_forward(self, x: Array, weights: LayerWeights) -> Array:
        gate, up = (self._project(x, weights.matrices[role]) for role in ("ffn_gate", "ffn_up"))
        return self._project(_swiglu(gate, up), weights.matrices["ffn_down"])

    def _experts(
        self, x: Array, rows: Sequence[Row], index: int, experts: Experts, weights: LayerWeights
    ) -> Array:
        def project(x: Array, role: str, expert: int) -> Array:
            dense, bias = self._dense[weights.matrices[role]], weights.vectors.get(f"{role}.bias")
            y = _product(x, dense.reshape(experts.count, -1, dense.shape[1])[expert])
            return y if bias is None else y + bias.reshape(experts.count, -1)[expert]

        scores = self._project(x, weights.matrices["ffn_gate_inp"], weights.vectors.get("ffn_gate_inp.bias"))
        chosen = self._choose(scores, rows, index, experts.k)
        shares = np.where(chosen, np.exp(scores - scores.max(axis=-1, keepdims=True)), 0)
        shares /= shares.sum(axis=-1, keepdims=True)
        total = np.zeros_like(x)
        for expert in np.flatnonzero(chosen.any(axis=0)).tolist():
            own = chosen[:, expert]
            gate, up = (project(x[own], role, expert) for role in ("ffn_gate_exps", "ffn_up_exps"))
            y = project(_swiglu(gate, up, experts.clamp), "ffn_down_exps", expert)
            total[own] += shares[own, expert, None] * y
        return total

    def _choose(self, scores: Array, rows: Sequence[Row], index: int, k: int) -> NDArray[np.bool_]:
        """Each row's best `k`, and of equals the first. A check may put the kernel's choices in its place."""
        return np.asarray(np.argsort(np.argsort(-scores, kind="stable")) < k)

    def _attention(
        self, x: Array, rows: Sequence[Row], index: int, mixer: Attention, weights: LayerWeights
    ) -> Array:
        positions = np.array([row.position for row in rows])
        q, k, v = self._heads(x, positions, mixer, weights)
        kv, table = self._kv[index], self._window_table if mixer.window else self._page_table
        for i, row in enumerate(rows):
            kv[table[row.slot, row.position // PAGE_SIZE]][:, row.position % PAGE_SIZE] = k[i], v[i]
        ends = positions + 1
        starts = np.maximum(ends - (mixer.window or ends), 0)
        mixed = np.empty_like(q)
        for slot, group in groupby(range(len(rows)), lambda i: rows[i].slot):
            mine = list(group)
            first = starts[mine[0]] // PAGE_SIZE
            pages = table[slot, first : positions[mine[-1]] // PAGE_SIZE + 1].tolist()
            if _UNMAPPED in pages:
                raise ValueError(f"Slot {slot} lacks a window page for position {positions[mine[0]]}.")
            keys, values = np.concatenate([kv[page] for page in pages], axis=1).astype(np.float32)
            for i in mine:
                seen = slice(starts[i] - first * PAGE_SIZE, ends[i] - first * PAGE_SIZE)
                mixed[i] = _attend(
                    q[i], keys[seen], values[seen], mixer.score_scale, weights.vectors.get("attn_sinks")
                )
        bias = weights.vectors.get("attn_output.bias")
        return self._project(mixed.reshape(len(rows), -1), weights.matrices["attn_output"], bias)

    def _heads(
        self, x: Array, positions: NDArray[np.intp], mixer: Attention, weights: LayerWeights
    ) -> tuple[Array, Array, Array]:
        """Queries, keys and values as [rows, heads, head_dim], with RoPE's pairs side by side."""
        x, vectors = self._norm(x, weights.vectors["attn_norm"]), weights.vectors
        q, k, v = (
            self._project(x, weights.matrices[role], vectors.get(f"{role}.bias")).reshape(
                len(x), -1, mixer.head_dim
            )
            for role in ("attn_q", "attn_k", "attn_v")
        )
        if mixer.qk_norm:
            q, k = self._norm(q, vectors["attn_q_norm"]), self._norm(k, vectors["attn_k_norm"])
        turns = mixer.rope.turns(positions, mixer.head_dim).astype(np.float32)[:, None]
        q, k = (_rotate(x[..., mixer.rope.in_pairs(mixer.head_dim)], turns) for x in (q, k))
        if mixer.query_gain:
            q = q * mixer.query_gain.at(positions).astype(np.float32)[:, None, None]
        if self._q8:
            return _hadamard(q), _round_to_q8(_hadamard(k)), _round_to_q8(v)
        return q, k, v

    def _norm(self, x: Array, gain: Array) -> Array:
        return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._config.rms_eps) * gain)

    def _project(self, x: Array, matrix: Matrix, bias: Array | None = None) -> Array:
        y = _product(x, self._dense[matrix])
        return y if bias is None else y + bias


def _product(x: Array, dense: Array) -> Array:
    columns, whole = np.ascontiguousarray(x)[:, :, None], len(dense) // _BAND * _BAND
    bands = dense[:whole].reshape(-1, 1, _BAND, dense.shape[1]) @ columns  # [bands, rows, _BAND, 1]
    return np.hstack([bands.swapaxes(0, 1).reshape(len(x), whole), (dense[whole:] @ columns)[..., 0]])


def _swiglu(gate: Array, up: Array, clamp: Clamp | None = None) -> Array:
    if clamp:
        gate, up = np.minimum(gate, clamp.limit), up.clip(-clamp.limit, clamp.limit) + 1
    return np.asarray(gate / (1 + np.exp(-gate * (clamp.slope if clamp else 1))) * up)


def _attend(q: Array, keys: Array, values: Array, scale: float, sinks: Array | None) -> Array:
    """Grouped-query attention of q [heads, d] over keys and values [length, kv heads, d]."""
    _, kv_heads, d = keys.shape
    scores = q.reshape(kv_heads, -1, d) @ keys.transpose(1, 2, 0) * scale  # [kv heads, group, length]
    if sinks is not None:
        scores = np.concatenate([scores, sinks.reshape(kv_heads, -1, 1)], axis=-1)
    weight = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weight[..., : len(keys)] @ values.transpose(1, 0, 2) / weight.sum(axis=-1, keepdims=True)
    return np.asarray(mixed.reshape(q.shape))


def _rotate(x: Array, turns: Array) -> Array:
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], turns[..., 0], turns[..., 1]
    return np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


def _hadamard(x: Array) -> Array:
    """The orthogonal transform of the last axis, whose length is a power of two."""
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = np.concatenate([even + odd, even - odd], axis=-1)
    return np.asarray(x * x.shape[-1] ** -0.5)


def _round_to_q8(x: Array) -> Array:
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scale = (np.abs(blocks).max(axis=-1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    codes = np.rint(blocks / np.where(scale == 0, 1, scale)).clip(-127, 127)
    return np.asarray((codes * scale).reshape(x.shape), np.float32)


@np.errstate(all="ignore")
def _dequantize(data: NDArray[np.uint8], type_name: str) -> Array:
    # `dequantize` gives the same values, but works 16 rows at a time and takes three times as long.
    if quantizer := getattr(gguf.quants, type_name, None):
        return np.asarray(quantizer.dequantize_rows(data), np.float32)
    return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]), np.float32)
