"""mma, ldmatrix and cp.async, as Triton's pipelined tl.dot uses them."""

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
    constants = {"M": M, "N": N, "STEP": STEP}
    signature = {"a": f"*{operand}", "b": f"*{operand}", "c": f"*{total}", "depth": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    # For sm_90 Triton would choose wgmma. PTX for sm_80 runs on every later card.
    kernel = triton.compile(
        triton.compiler.ASTSource(
            product, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
        ),
        target=triton.backends.compiler.GPUTarget("cuda", 80, 32),
        options={"num_warps": 4, "num_stages": 3, "ptx_version": 80},
    )
    ptx = kernel.asm["ptx"]
    assert all(word in ptx for word in (f"mma.sync.aligned.{shape}", "ldmatrix", "cp.async"))

    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 99, (M, K)), rng.integers(-99, 99, (K, N))
    out = np.zeros((M, N), "i4" if total == "i32" else "f4")
    scratch = [np.uint64(0)] * 2  # Triton appends pointers that this kernel does not use
    gpu.load(ptx.encode() + b"\0").run(
        "product",
        encode(a, operand),
        encode(b, operand),
        out,
        np.int32(K),
        *scratch,
        block=128,
        shared=kernel.metadata.shared,
    )
    assert (out == a @ b).all()
