"""Operands and expected results for each primitive in csrc/probes/doctor.cu, from the PTX ISA."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from monokernel.runtime.doctor.kernels import Kernels, Probe, Verdict, Words

#: The operands a and b, and the result, each as [lane, word].
Case = tuple[Words, Words, Words]

_CASES = 8


@dataclass(frozen=True, slots=True)
class Primitive:
    name: str
    instructions: str
    probe: Probe
    case: Callable[[Generator], Case]
    #: How far an f32 result may be off, in units in its last place.
    ulps: int = 0


def check_primitive(kernels: Kernels, primitive: Primitive) -> Verdict:
    generator = np.random.default_rng(primitive.probe)
    for _ in range(_CASES):
        a, b, expected = primitive.case(generator)
        kernels.mailbox["stop"] = b[0, 0]
        result = kernels.apply(primitive.probe, a, b)
        if primitive.probe == Probe.PROBE_HOST_MEMORY:
            result[:, 2:] = kernels.mailbox["tokens"][0, :1].view(np.uint32)
        for lane, word in np.argwhere(abs(result.astype(np.int64) - expected) > primitive.ulps):
            return False, (
                f"{primitive.instructions}: word {word} of lane {lane} is {result[lane, word]:#010x}, "
                f"not {expected[lane, word]:#010x}"
            )
    return True, primitive.instructions


def _words(*columns: Any) -> Words:
    """Up to four columns, each of f32s, pairs of f16s or integers. Those left out are zero."""
    words = np.zeros((32, 4), np.uint32)
    for index, column in enumerate(map(np.ascontiguousarray, columns)):
        words[:, index] = column.view(np.uint32).ravel() if column.dtype.kind == "f" else column & 0xFFFFFFFF
    return words


def _random_words(generator: Generator) -> NDArray[np.uint64]:
    """Four columns, with room to add them up."""
    return generator.integers(2**32, size=(4, 32), dtype=np.uint64)


def _convert(generator: Generator) -> Case:
    floats = (generator.normal(size=(32, 2)) * 2.0 ** generator.integers(-26, 13, (32, 2))).astype(np.float32)
    halves = floats.astype(np.float16)
    return _words(*floats.T), _words(halves), _words(halves, *halves.T.astype(np.float32))


def _subnormals(generator: Generator) -> Case:
    """The weight decoder's step: a masked code, which is a subnormal, times a large scale plus an offset."""
    codes = generator.integers(1, 2**11, (4, 32, 2)).astype(np.uint16).view(np.float16)
    factors = (generator.normal(size=(3, 32, 2)) * [[[2.0**12]], [[2.0**-3]], [[1.0]]]).astype(np.float16)
    (x, y, z, w), (scale, offset, factor) = codes.astype(np.float64), factors.astype(np.float64)
    exact = (x * scale + offset, y * scale[:, :1] + offset[:, 1:], z * factor, z - w)
    return _words(*codes), _words(*factors), _words(*(value.astype(np.float16) for value in exact))


def _bits(generator: Generator) -> Case:
    (x, y, z, w), (shift, selector, other, _) = _random_words(generator), _random_words(generator)
    picked = np.zeros_like(x)
    for i in range(4):
        byte = (y << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255
        picked |= np.where(selector >> 4 * i & 8, (byte >> 7) * 255, byte) << 8 * i
    selected, rotated = (x ^ y ^ z) & w | other & ~w, (w << 32 | w) >> shift % 32
    return _words(x, y, z, w), _words(shift, selector, other), _words(x & y | z, selected, rotated, picked)


def _fast_math(generator: Generator) -> Case:
    operands = generator.uniform((-60, 4, 1e-3, 1e-3), (41, 1e4, 1e3, 1e3), (32, 4)).T
    x, y, z, w = operands.astype(np.float32).astype(np.float64)
    exact = np.array([np.exp2(x), np.log2(y), 1 / z, w**-0.5], np.float32)
    return _words(*operands.astype(np.float32)), _words(), _words(*exact)


def _mma(generator: Generator, units: tuple[float, float] = (1, 1)) -> Case:
    """Integers, whose sums are exact in any order. A lane's two neighbours in a row of eight are a word."""
    a, b = (generator.integers(-64, 65, (rows, 16)).astype(np.float32) for rows in (16, 8))
    c0, c1 = generator.integers(1, 1000, (2, 32)).astype(np.float32) / 2 * units[0] * units[1]
    a, b = a * units[0], b * units[1]
    a_words = [a[row : row + 8, col : col + 8].astype(np.float16) for col in (0, 8) for row in (0, 8)]
    low, high = (a @ b.T + a[:, :8] @ b[:, 8:].T).reshape(2, 32, 2)
    return (
        _words(*a_words),
        _words(b[:, :8].astype(np.float16), b[:, 8:].astype(np.float16), c0, c1),
        _words(low[:, 0] + c0, low[:, 1] + c1, high[:, 0] + c1, high[:, 1] + c0),
    )


def _shuffles(generator: Generator) -> Case:
    x, y, z, w = _random_words(generator)
    highest = np.tile(y.reshape(8, 4).max(axis=0), 8) ^ x.max()
    expected = _words(x.sum(), highest, z.cumsum(), (w & 1).sum())
    return _words(x, y, z, w), _words(), expected


def _loads(generator: Generator) -> Case:
    x, y, z, w = _random_words(generator)
    return _words(x, y, z, w), _words(), _words(x ^ w, y ^ z, z ^ x, x ^ w)


def _shared_atomics(generator: Generator) -> Case:
    low, high, *_ = _random_words(generator)
    largest = (high % 3 << 32 | low).max()
    return _words(low, high % 3), _words(), _words(largest, largest >> 32)


def _host_memory(generator: Generator) -> Case:
    """The kernel reads b's first word from the host, and sends it a's first two."""
    x, y, stop, _ = _random_words(generator)
    return _words(x, y), _words(stop), _words(stop[0], 0, x[0], y[0])


PRIMITIVES = (
    Primitive("f16 conversion", "cvt.rn", Probe.PROBE_CONVERT, _convert),
    Primitive("f16 subnormals", "fma, mul, sub (f16x2)", Probe.PROBE_SUBNORMALS, _subnormals),
    Primitive("bit operations", "lop3, shf, prmt", Probe.PROBE_BITS, _bits),
    Primitive("fast math", "ex2, lg2, rcp, rsqrt", Probe.PROBE_FAST_MATH, _fast_math, ulps=8),
    Primitive("tensor cores", "mma", Probe.PROBE_MMA, _mma),
    # Small weights and inputs are subnormal, and the ISA does not say what `mma` makes of those.
    Primitive("subnormal weights", "mma", Probe.PROBE_MMA, partial(_mma, units=(2.0**-24, 1))),
    Primitive("subnormal inputs", "mma", Probe.PROBE_MMA, partial(_mma, units=(1, 2.0**-24))),
    Primitive("warp exchange", "shfl, vote, redux", Probe.PROBE_SHUFFLES, _shuffles),
    Primitive("loads", "ld.nc, ld.relaxed, prefetch", Probe.PROBE_LOADS, _loads),
    Primitive("shared atomics", "atom.max.u64", Probe.PROBE_SHARED_ATOMICS, _shared_atomics),
    Primitive("host memory", "ld, st (relaxed.sys)", Probe.PROBE_HOST_MEMORY, _host_memory),
)
