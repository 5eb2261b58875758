"""mma, wgmma, ldmatrix and cp.async, as Triton's pipelined tl.dot uses them."""

import re

import numpy as np
import pytest

triton = pytest.importorskip("triton")
tl = triton.language

M, N, K, STEP = 64, 32, 256, 32


@triton.jit
def product(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, STEP)
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, depth, STEP):
        left = tl.load(a + m[:, None] * depth + start + k[None, :])
        right = tl.load(b + (start + k[:, None]) * N + n[None, :])
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * N + n[None, :], total)


@triton.jit
def any_order(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr, ORDER: tl.constexpr):
    """ORDER is A's contiguous axis, then B's. "r" is "k" with A doubled in registers."""
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, STEP)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, STEP):
        across, down = start + k[None, :], start + k[:, None]
        left = tl.load(a + across * M + m) if ORDER[0] == "m" else tl.load(a + m * depth + across)
        right = tl.load(b + down * N + n) if ORDER[1] == "n" else tl.load(b + n * depth + down)
        total = tl.dot(left + left if ORDER[0] == "r" else left, right, total)
    tl.store(c + m * N + n, total)


def compiled(function, operand, total, constants, arch, warps=4):
    signature = {"a": f"*{operand}", "b": f"*{operand}", "c": f"*{total}", "depth": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    return triton.compile(
        triton.compiler.ASTSource(
            function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
        ),
        target=triton.backends.compiler.GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": 3, "ptx_version": 80},
    )


def run(gpu, kernel, a, b, out):
    scratch = [np.uint64(0)] * 2  # Triton appends pointers that these kernels do not use
    shape = {"block": 32 * kernel.metadata.num_warps, "shared": kernel.metadata.shared}
    gpu.load(kernel.asm["ptx"].encode() + b"\0").run(kernel.name, a, b, out, np.int32(K), *scratch, **shape)


def encode(values, name):
    if name == "bf16":
        return (values.astype("f4").view("u4") >> 16).astype("u2")
    return values.astype({"fp16": "f2", "fp32": "f4", "i8": "i1"}[name])


@pytest.mark.parametrize(
    ("operand", "shape"),
    [("fp16", "m16n8k16"), ("bf16", "m16n8k16"), ("fp32", "m16n8k8"), ("i8", "m16n8k32")],
)
def test_a_pipelined_product_is_right(gpu, operand, shape):
    if gpu.arch < 80:
        pytest.skip("needs sm_80")
    total = "i32" if operand == "i8" else "fp32"
    # For sm_90 Triton would choose wgmma. PTX for sm_80 runs on every later card.
    kernel = compiled(product, operand, total, {"M": M, "N": N, "STEP": STEP}, 80)
    assert all(word in kernel.asm["ptx"] for word in (f"mma.sync.aligned.{shape}", "ldmatrix", "cp.async"))

    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 99, (M, K)), rng.integers(-99, 99, (K, N))
    out = np.zeros((M, N), "i4" if total == "i32" else "f4")
    run(gpu, kernel, encode(a, operand), encode(b, operand), out)
    assert (out == a @ b).all()


# Triton swizzles over the bytes of a tile's contiguous axis, up to 128.
@pytest.mark.parametrize(
    ("order", "m", "n", "step"),
    [("kk", 64, 32, 64), ("kk", 64, 16, 16), ("kn", 128, 32, 32), ("mn", 64, 128, 16), ("rk", 64, 64, 32)],
)
def test_a_pipelined_warpgroup_product_is_right(gpu, order, m, n, step):
    if gpu.arch != 90:
        pytest.skip("needs sm_90")
    constants = {"M": m, "N": n, "STEP": step, "ORDER": order}
    kernel = compiled(any_order, "fp16", "fp32", constants, 90, warps=m // 16)
    first_operand = "{" if order[0] == "r" else "%"
    assert re.search(rf"wgmma\.mma_async\S*m64n{n}k16\S* {{.*?}}, {first_operand}", kernel.asm["ptx"])

    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 99, (m, K)), rng.integers(-99, 99, (K, n))
    left, right = a.T if order[0] == "m" else a, b if order[1] == "n" else b.T
    run(
        gpu,
        kernel,
        left.astype("f2", order="C"),
        right.astype("f2", order="C"),
        out := np.zeros((m, n), "f4"),
    )
    assert (out == (2 if order[0] == "r" else 1) * a @ b).all()
