"""Each lane-wise instruction against Python's integers or NumPy's floats, on edge cases and random bits."""

import math
from fractions import Fraction

import numpy as np
import pytest

COUNT = 1024
TYPES = {
    **{
        f"{kind}{bits}": np.dtype(f"{letter}{bits // 8}")
        for kind, letter in ("uu", "si", "bu")
        for bits in (16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "n32": np.dtype("u4"),  # a small count
    "h32": np.dtype("u4"),  # two f16s
}


def clamp(x, low, high):
    return min(max(x, low), high)


def divide(a, b):
    return None if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def signed(x, bits):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permute(a, b, selectors):
    chosen = [((b << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255, selectors >> 4 * i & 8) for i in range(4)]
    return sum((byte // 128 * 255 if sign else byte) << 8 * i for i, (byte, sign) in enumerate(chosen))


def rounded(exact, dtype, mode="rn"):
    """The Fraction `exact` in a float type, rounded once."""
    info = np.finfo(dtype)
    if exact == 0:
        return 0.0
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    value = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step
    return float(value) if abs(value) <= Fraction(float(info.max)) else None


def fma(dtype, mode="rn"):
    def compute(*operands):
        if not all(map(math.isfinite, operands)):
            return None
        a, b, c = (Fraction(float(x)) for x in operands)
        return rounded(a * b + c, dtype, mode)

    return compute


def to_float(dtype, mode):
    return lambda a: (
        rounded(Fraction(a if isinstance(a, int) else float(a)), dtype, mode) if math.isfinite(a) else None
    )


def to_integer(how, low, high):
    return lambda a: None if a != a else how(clamp(float(a), low, high))


def flushed(a):
    return np.float32(0) if abs(a) < 2.0**-126 else a


def pair(operation):
    def compute(*words):
        halves = [np.array([word], "u4").view("f2") for word in words]
        results = [operation(*(half[i] for half in halves)) for i in (0, 1)]
        return (
            None
            if any(x is None or x != x or x == 0 for x in results)
            else int(np.array(results, "f2").view("u4")[0])
        )

    return compute


def brain(a):
    bits = int(a.view("u4"))
    return None if a != a else round(Fraction(bits, 1 << 16))


def predicate(compare):
    return f"{{.reg .pred p; setp.{compare} p, %1, %2; selp.u32 %0, 1, 0, p;}}"


# The instruction, the types of its result and operands, and its meaning; None where that is not pinned.
EXACT = [
    ("add.s64", "s64 s64 s64", lambda a, b: a + b),
    ("sub.s64", "s64 s64 s64", lambda a, b: a - b),
    ("sub.s16", "s16 s16 s16", lambda a, b: a - b),
    ("add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, -(2**31), 2**31 - 1)),
    ("mul.lo.s64", "s64 s64 s64", lambda a, b: a * b),
    ("mul.hi.s32", "s32 s32 s32", lambda a, b: a * b >> 32),
    ("mul.hi.u64", "u64 u64 u64", lambda a, b: a * b >> 64),
    ("mul.hi.u16", "u16 u16 u16", lambda a, b: a * b >> 16),
    ("mul.wide.s16", "s32 s16 s16", lambda a, b: a * b),
    ("mad.wide.s32", "s64 s32 s32 s64", lambda a, b, c: a * b + c),
    ("mad.wide.u32", "u64 u32 u32 u64", lambda a, b, c: a * b + c),
    ("mul24.lo.s32", "s32 s32 s32", lambda a, b: signed(a, 24) * signed(b, 24)),
    ("div.s32", "s32 s32 s32", divide),
    ("div.u64", "u64 u64 u64", divide),
    ("rem.s32", "s32 s32 s32", lambda a, b: a - b * divide(a, b) if b else None),
    ("abs.s32", "s32 s32", abs),
    ("neg.s64", "s64 s64", lambda a: -a),
    ("min.s16", "s16 s16 s16", min),
    ("max.u64", "u64 u64 u64", max),
    ("sad.s32", "s32 s32 s32 s32", lambda a, b, c: abs(a - b) + c),
    (
        "dp4a.s32.u32",
        "s32 u32 u32 s32",
        lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
    ),
    (
        "dp2a.hi.u32.s32",
        "s32 u32 u32 s32",
        lambda a, b, c: c + a % 65536 * signed(b >> 16, 8) + (a >> 16) * signed(b >> 24, 8),
    ),
    ("shl.b32", "u32 u32 n32", lambda a, n: a << n),
    ("shl.b64", "u64 u64 n32", lambda a, n: a << n),
    ("shl.b16", "u16 u16 n32", lambda a, n: a << n),
    *((f"shr.{t}", f"{t} {t} n32", lambda a, n: a >> n) for t in ("s16", "u16", "s32", "u32", "s64", "u64")),
    ("shf.l.wrap.b32", "u32 u32 u32 n32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.wrap.b32", "u32 u32 u32 n32", lambda a, b, n: (b << 32 | a) >> n % 32),
    ("shf.r.clamp.b32", "u32 u32 u32 n32", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("lop3.b32 %0, %1, %2, %3, 0xea;", "u32 u32 u32 u32", lambda a, b, c: a & b | c),
    ("lop3.b32 %0, %1, %2, %3, 0x4b;", "u32 u32 u32 u32", lambda a, b, c: a ^ (~b | c)),
    ("prmt.b32", "u32 u32 u32 u32", permute),
    ("bfe.u32", "u32 u32 n32 n32", lambda a, at, n: a >> at & 2**n - 1),
    ("bfe.s32", "s32 s32 n32 n32", lambda a, at, n: signed(a >> at, n) if n else 0),
    ("bfi.b32", "u32 u32 u32 n32 n32", lambda a, b, at, n: b & ~(2**n - 1 << at) | a % 2**n << at),
    ("bmsk.clamp.b32", "u32 n32 n32", lambda at, n: 2**n - 1 << at),
    ("bmsk.wrap.b32", "u32 n32 n32", lambda at, n: 2 ** (n % 32) - 1 << at % 32),
    ("szext.clamp.s32", "s32 s32 n32", lambda a, n: signed(a, n) if n else 0),
    (
        "{.reg .b32 t; mad.lo.cc.u32 t, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0;}",
        "u32 u32 u32 u32",
        lambda a, b, c: a * b + c >> 32,
    ),
    (
        "{.reg .b64 t; sub.cc.u64 t, %1, %2; subc.u64 %0, %3, 0;}",
        "u64 u64 u64 u64",
        lambda a, b, c: c - (a < b),
    ),
    ("popc.b64", "u32 u64", int.bit_count),
    ("clz.b32", "u32 u32", lambda a: 32 - a.bit_length()),
    ("bfind.s32", "s32 s32", lambda a: max(a, ~a).bit_length() - 1),
    ("bfind.shiftamt.u32", "s32 u32", lambda a: 32 - a.bit_length() if a else -1),
    ("brev.b32", "u32 u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("mov.b64 %0, {%1, %2};", "u64 u32 u32", lambda a, b: b << 32 | a),
    ("{.reg .b16 a, b, c; mov.b64 {a, b, %0, c}, %1;}", "u16 u64", lambda a: a >> 32),
    ("cvt.s64.s16", "s64 s16", int),
    ("cvt.u64.s32", "u64 s32", int),
    ("cvt.s32.s8", "s32 s32", lambda a: signed(a, 8)),
    ("cvt.s64.s32", "s64 s64", lambda a: signed(a, 32)),
    ("cvt.sat.u16.s32", "u16 s32", lambda a: clamp(a, 0, 65535)),
    (predicate("lt.s16"), "u32 s16 s16", lambda a, b: a < b),
    (predicate("hs.u64"), "u32 u64 u64", lambda a, b: a >= b),
    (predicate("ne.f32"), "u32 f32 f32", lambda a, b: a < b or a > b),
    (predicate("geu.f32"), "u32 f32 f32", lambda a, b: not a < b),
    (predicate("le.f16"), "u32 f16 f16", lambda a, b: a <= b),
    ("set.gt.u32.f32", "s32 f32 f32", lambda a, b: -int(a > b)),
    *((f"add.rn.{t}", f"{t} {t} {t}", np.add) for t in ("f16", "f32", "f64")),
    *((f"fma.rn.{t}", f"{t} {t} {t} {t}", fma(TYPES[t])) for t in ("f16", "f32", "f64")),
    *((f"fma.{mode}.f32", "f32 f32 f32 f32", fma("f4", mode)) for mode in ("rz", "rm", "rp")),
    ("mul.rn.f16x2", "h32 h32 h32", pair(np.multiply)),
    ("sub.rn.f16x2", "h32 h32 h32", pair(np.subtract)),
    ("fma.rn.f16x2", "h32 h32 h32 h32", pair(fma("f2"))),
    ("add.ftz.f32", "f32 f32 f32", lambda a, b: flushed(flushed(a) + flushed(b))),
    ("mul.sat.f32", "f32 f32 f32", lambda a, b: clamp(a * b, 0, 1) if a * b == a * b else 0),
    ("div.rn.f32", "f32 f32 f32", np.divide),
    ("sqrt.rn.f32", "f32 f32", np.sqrt),
    ("min.f32", "f32 f32 f32", np.fmin),
    ("max.f32", "f32 f32 f32", np.fmax),
    ("copysign.f32", "f32 f32 f32", lambda a, b: np.copysign(b, a)),
    ("cvt.f32.f16", "f32 f16", np.float32),
    ("cvt.rn.f16.f32", "f16 f32", np.float16),
    ("cvt.rn.f32.f64", "f32 f64", np.float32),
    ("cvt.rz.f16.f32", "f16 f32", to_float("f2", "rz")),
    ("cvt.rp.f32.f64", "f32 f64", to_float("f4", "rp")),
    ("cvt.rn.f32.u64", "f32 u64", to_float("f4", "rn")),
    ("cvt.rm.f32.s32", "f32 s32", to_float("f4", "rm")),
    ("cvt.rn.f16.s32", "f16 s32", to_float("f2", "rn")),
    ("cvt.rni.f32.f32", "f32 f32", np.rint),
    ("cvt.rni.s32.f32", "s32 f32", to_integer(round, -(2**31), 2**31 - 1)),
    ("cvt.rzi.u64.f32", "u64 f32", to_integer(math.trunc, 0, 2**64 - 1)),
    ("cvt.rmi.s16.f64", "s16 f64", to_integer(math.floor, -(2**15), 2**15 - 1)),
]

FROM_AMPERE = [
    ("cvt.rn.bf16.f32", "u16 f32", brain),
    (
        "{.reg .b32 w; .reg .b16 low; cvt.rn.f16x2.f32 w, %1, %2; mov.b32 {low, %0}, w;}",
        "f16 f32 f32",
        lambda a, b: np.float16(a),
    ),
    ("max.NaN.f32", "f32 f32 f32", np.maximum),
]

# The function, the range of inputs, and the ISA's bound on relative and absolute error.
APPROXIMATE = {
    "ex2": (np.exp2, (-100, 100), 2**-22, 0),
    "lg2": (np.log2, (1e-3, 100), 2**-22, 2**-22),
    "rcp": (np.reciprocal, (1e-3, 100), 2**-23, 0),
    "rsqrt": (lambda x: x**-0.5, (1e-3, 100), 2**-22.9, 0),
    "sqrt": (np.sqrt, (1e-3, 100), 2**-23, 0),
    "sin": (np.sin, (-3, 3), 0, 2**-20.5),
    "tanh": (np.tanh, (-5, 5), 2**-11, 0),
}
CASES = [*EXACT, *FROM_AMPERE, *((f"{name}.approx.f32", "f32 f32", None) for name in APPROXIMATE)]


def kernel(index, instruction, signature):
    """Thread i applies the instruction to column i of a table of 64-bit cells, and writes row 0."""
    sizes = [TYPES[name].itemsize for name in signature.split()]
    if ";" not in instruction:
        instruction += " " + ", ".join(f"%{i}" for i in range(len(sizes))) + ";"
    forms = {2: ("h", "short"), 4: ("r", "int"), 8: ("l", "long long")}
    result, *operands = (
        f'{forms[n][0]}"(*({forms[n][1]}*)(t + {i * COUNT} + threadIdx.x))' for i, n in enumerate(sizes)
    )
    inputs = ", ".join('"' + operand for operand in operands)
    body = f'asm("{instruction}" : "={result} : {inputs});'
    return f'extern "C" __global__ void k{index}(long long* t) {{ {body} }}\n'


@pytest.fixture(scope="module")
def evaluate(gpu):
    cases = [case for case in CASES if gpu.arch >= 80 or case not in FROM_AMPERE]
    module = gpu.compile("".join(kernel(i, *case[:2]) for i, case in enumerate(cases)))
    names = {case[:2]: f"k{i}" for i, case in enumerate(cases)}

    def run(instruction, signature, operands):
        if (instruction, signature) not in names:
            pytest.skip("needs sm_80")
        table = np.zeros((1 + len(operands), COUNT), np.uint64)
        table[1:] = [operand.view(f"u{operand.itemsize}").astype(np.uint64) for operand in operands]
        module.run(names[instruction, signature], table, block=COUNT)
        result = TYPES[signature.split()[0]]
        return table[0].astype(f"u{result.itemsize}").view(result)

    return run


def samples(name, rng):
    dtype = TYPES[name]
    if name == "n32":
        return rng.integers(70, size=COUNT, dtype=dtype)
    if name == "h32":
        return np.stack([samples("f16", rng), samples("f16", rng)], axis=1).view(dtype).ravel()
    values = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [
            0,
            -0.0,
            1,
            -1,
            0.5,
            2.5,
            65504,
            np.inf,
            -np.inf,
            np.nan,
            info.max,
            info.tiny,
            info.smallest_subnormal,
        ]
        values[np.isnan(values)] = np.nan  # no signalling ones, which NumPy treats apart
        values[COUNT // 2 :] = rng.normal(size=COUNT // 2) * 4.0 ** rng.integers(-4, 5, COUNT // 2)
    else:
        info = np.iinfo(dtype)
        edges = [0, 1, 2, 255, info.max, info.min, info.max - 1, -1 if info.min else 3]
        values[COUNT // 2 :] >>= rng.integers(info.bits, size=COUNT // 2).astype(dtype)
    values[: COUNT // 4] = rng.choice(np.array(edges, dtype), COUNT // 4)
    return values


@pytest.mark.parametrize(
    ("instruction", "signature", "meaning"),
    EXACT + FROM_AMPERE,
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_exact_instruction_gives_its_defined_result(evaluate, instruction, signature, meaning):
    rng = np.random.default_rng(0)
    operands = [samples(name, rng) for name in signature.split()[1:]]
    results = evaluate(instruction, signature, operands)
    pinned = 0
    with np.errstate(all="ignore"):
        for result, *values in zip(
            results, *(x if x.dtype.kind == "f" else x.tolist() for x in operands), strict=True
        ):
            if (expected := meaning(*values)) is None:
                continue
            pinned += 1
            if result.dtype.kind == "f":
                assert result == expected or (result != result and expected != expected), values
            else:
                assert (int(result) - int(expected)) % 256**result.itemsize == 0, (values, result, expected)
    assert pinned > COUNT // 4


@pytest.mark.parametrize("name", APPROXIMATE)
def test_an_approximation_is_repeatable_inexact_and_within_its_bound(evaluate, name):
    function, bounds, relative, absolute = APPROXIMATE[name]
    x = np.random.default_rng(0).uniform(*bounds, COUNT).astype(np.float32)
    first, again = (evaluate(f"{name}.approx.f32", "f32 f32", [x]) for _ in range(2))
    exact = function(x.astype(np.float64))
    assert (first == again).all()
    assert (first != exact.astype(np.float32)).any()
    assert (np.abs(first - exact) <= np.maximum(relative * np.abs(exact), absolute)).all()
