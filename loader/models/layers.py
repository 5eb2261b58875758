"""The one description of a model: a list of layers, and the parts that each is made of.

An architecture's file builds it from a GGUF's keys. The tensor check, the reference, the kernel's plan, the
tapes, the generated header, synthetic models, `convert` and `inspect` all read it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.loader.models.rope import Pairs, Rope


@dataclass(frozen=True, slots=True)
class Part:
    """A matrix or a vector of a layer."""

    #: Its name in GGUF, without `blk.N.` and `.weight`.
    role: str
    #: Outermost first. A part of the experts has one for each, in its first dimension.
    shape: tuple[int, ...]
    #: The name of its tensor in a Hugging Face checkpoint, without `model.layers.N.`. The router and the
    #: experts have none, since checkpoints lay them out in several ways.
    checkpoint: str
    #: The tensor in which a file stacks its rows with other parts', if it has none of its own.
    fused_in: str | None = None
    #: Its rows are heads that RoPE rotates.
    rotated: bool = False
    #: Its name in GGUF, where that is not its role.
    alias: str | None = None

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1 and not self.role.endswith(".bias")


@dataclass(frozen=True, slots=True)
class Projection:
    """The matrices that multiply one input.

    Those of a stack follow each other in the output. Several stacks meet output by output, as gate and up do.
    """

    name: str
    stacks: tuple[tuple[str, ...], ...]
    #: Each matrix holds so many experts' rows, end to end, of which a token uses `chosen`.
    experts: int = 1
    chosen: int = 1


@dataclass(frozen=True, slots=True)
class QueryGain:
    """Sharpens attention in a long context: queries times 1 + rate ln(1 + position // period)."""

    rate: float
    period: int

    def at(self, positions: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(1 + self.rate * np.log1p(positions // self.period), np.float64)


@dataclass(frozen=True, slots=True)
class Attention:
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    #: Multiplies the product of a query and a key.
    score_scale: float
    #: Each query and key head is RMS-normalised before RoPE.
    qk_norm: bool = False
    qkv_bias: bool = False
    #: The file stacks Q, K and V in one tensor.
    fused: bool = False
    query_gain: QueryGain | None = None
    #: A query sees this many positions, its own included. 0 is the whole context.
    window: int = 0
    #: Each head has one more score in its softmax, which weighs no value.
    sinks: bool = False
    output_bias: bool = False

    @property
    def cached_values(self) -> int:
        """What it keeps for each position: a key and a value for each KV head."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def projections(self) -> tuple[Projection, ...]:
        return Projection("qkv", (("attn_q", "attn_k", "attn_v"),)), Projection("output", (("attn_output",),))

    def parts(self, hidden: int) -> list[Part]:
        rows = {"q": self.heads * self.head_dim} | dict.fromkeys("kv", self.kv_heads * self.head_dim)
        parts = [Part("attn_norm", (hidden,), "input_layernorm.weight")]
        for x, count in rows.items():
            theirs, fused_in = ("qkv", "attn_qkv") if self.fused else (x, None)
            parts.append(
                Part(f"attn_{x}", (count, hidden), f"self_attn.{theirs}_proj.weight", fused_in, x != "v")
            )
            if self.qkv_bias:
                parts.append(Part(f"attn_{x}.bias", (count,), f"self_attn.{x}_proj.bias", rotated=x != "v"))
            if self.qk_norm and x != "v":
                parts.append(Part(f"attn_{x}_norm", (self.head_dim,), f"self_attn.{x}_norm.weight"))
        parts.append(Part("attn_output", (hidden, rows["q"]), "self_attn.o_proj.weight"))
        if self.output_bias:
            parts.append(Part("attn_output.bias", (hidden,), "self_attn.o_proj.bias"))
        if self.sinks:
            parts.append(Part("attn_sinks", (self.heads,), "self_attn.sinks"))
        return parts


@dataclass(frozen=True, slots=True)
class FeedForward:
    """SwiGLU."""

    width: int
    #: The file stacks gate and up in one tensor, under up's name.
    fused: bool = False

    @property
    def projections(self) -> tuple[Projection, ...]:
        return Projection("gate_up", (("ffn_gate",), ("ffn_up",))), Projection("down", (("ffn_down",),))

    def parts(self, hidden: int) -> list[Part]:
        parts = [Part("ffn_norm", (hidden,), "post_attention_layernorm.weight")]
        for x in ("gate", "up"):
            theirs, fused_in = ("gate_up", "ffn_up") if self.fused else (x, None)
            parts.append(Part(f"ffn_{x}", (self.width, hidden), f"mlp.{theirs}_proj.weight", fused_in))
        return [*parts, Part("ffn_down", (hidden, self.width), "mlp.down_proj.weight")]


@dataclass(frozen=True, slots=True)
class Clamp:
    """gpt-oss's SwiGLU: g sigmoid(slope g) (u + 1), where g = min(gate, limit) and u = up within ±limit."""

    limit: float
    slope: float


@dataclass(frozen=True, slots=True)
class Experts:
    """A router scores `count` SwiGLUs. The best `k` run, and are weighed by the softmax of their scores."""

    count: int
    k: int
    #: Of each.
    width: int
    #: On the router and on all three matrices.
    biased: bool = False
    clamp: Clamp | None = None
    #: The file's name for the part whose role is `ffn_norm`.
    norm: str = "ffn_norm"

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (
            Projection("router", (("ffn_gate_inp",),)),
            Projection("gate_up", (("ffn_gate_exps",), ("ffn_up_exps",)), self.count, self.k),
            Projection("down", (("ffn_down_exps",),), self.count, self.k),
        )

    def parts(self, hidden: int) -> list[Part]:
        shapes = {
            "ffn_gate_inp": (self.count, hidden),
            "ffn_gate_exps": (self.count, self.width, hidden),
            "ffn_up_exps": (self.count, self.width, hidden),
            "ffn_down_exps": (self.count, hidden, self.width),
        }
        parts = [Part("ffn_norm", (hidden,), "post_attention_layernorm.weight", alias=self.norm)]
        for role, shape in shapes.items():
            parts.append(Part(role, shape, ""))
            if self.biased:
                parts.append(Part(f"{role}.bias", shape[:-1], ""))
        return parts


@dataclass(frozen=True, slots=True)
class Layer:
    """x += mixer(rmsnorm(x)), then x += feed_forward(rmsnorm(x))."""

    mixer: Attention
    feed_forward: FeedForward | Experts
    #: Multiplies what each of the two adds.
    residual_scale: float = 1.0

    @property
    def projections(self) -> tuple[Projection, ...]:
        """In the order in which they run."""
        return *self.mixer.projections, *self.feed_forward.projections

    def parts(self, hidden: int) -> list[Part]:
        return self.mixer.parts(hidden) + self.feed_forward.parts(hidden)


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The shapes and constants of a decoder."""

    architecture: str
    hidden: int
    vocab: int
    context_length: int
    rms_eps: float
    layers: tuple[Layer, ...] = field(repr=False)
    #: These multiply a token's embedding and the logits.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    # Derived. The sizes are the first layer's; the kernel runs only models whose layers all have the same.
    n_layers: int = field(init=False)
    ffn: int = field(init=False)
    n_heads: int = field(init=False)
    n_kv_heads: int = field(init=False)
    head_dim: int = field(init=False)
    rope_pairs: Pairs = field(init=False)
    rope_frequencies: tuple[float, ...] = field(init=False)
    rope_magnitude: float = field(init=False)

    def __post_init__(self) -> None:
        mixer = self.layers[0].mixer
        derived = {
            "n_layers": len(self.layers),
            "ffn": self.layers[0].feed_forward.width,
            "n_heads": mixer.heads,
            "n_kv_heads": mixer.kv_heads,
            "head_dim": mixer.head_dim,
            "rope_pairs": mixer.rope.pairs,
            "rope_frequencies": mixer.rope.frequencies,
            "rope_magnitude": mixer.rope.magnitude,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    @property
    def window(self) -> int:
        """That of the layers that have one, or 0."""
        return max(layer.mixer.window for layer in self.layers)

    def with_layers(self, change: Callable[[int, Layer], Layer]) -> ModelConfig:
        """`change` is given each layer's index too."""
        return replace(self, layers=tuple(change(*numbered) for numbered in enumerate(self.layers)))

    def with_mixers(self, change: Callable[[int, Attention], Attention]) -> ModelConfig:
        return self.with_layers(lambda index, layer: replace(layer, mixer=change(index, layer.mixer)))

    def for_context(self, length: int) -> ModelConfig:
        """As an engine with this `max_context` runs it. A window that holds all of that is none."""
        return self.with_mixers(
            lambda _, m: replace(m, rope=m.rope.for_context(length), window=m.window * (m.window < length))
        )
