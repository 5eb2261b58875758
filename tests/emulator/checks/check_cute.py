"""Tensor-core fragments and the mbarrier protocol, as CuTe and CUTLASS lay them out."""

import numpy as np
import pytest

from tests.emulator.gpu import compile_cubin
from tests.emulator.kernels import source

# The first architecture, the operands' type and range, and the sums' type. Every sum is exact in its type.
PRODUCTS = {
    "m16n8k8": (75, "f2", (-99, 99), "f4"),
    "m16n8k8_ldmatrix": (75, "f2", (-99, 99), "f4"),
    "m16n8k8_ldmatrix_trans": (75, "f2", (-99, 99), "f4"),
    "m8n8k16_s8": (75, "i1", (-128, 128), "i4"),
    "m16n8k16": (80, "f2", (-99, 99), "f4"),
    "m16n8k16_half_sums": (80, "f2", (-4, 5), "f2"),
    "m16n8k16_u8": (80, "u1", (0, 256), "i4"),
    "m16n8k32_s8": (80, "i1", (-128, 128), "i4"),
}

# N, K and the product's sign.
WARPGROUP_PRODUCTS = {
    "registers": (64, 32, 1),
    "negated_a": (8, 32, -1),
    "negated_b": (16, 32, -1),
    "swizzle_32": (16, 32, 1),
    "transposed": (16, 32, 1),
    "transposed_32": (32, 32, 1),
}


@pytest.fixture(scope="module")
def module(gpu, cutlass_headers):
    text, arch = source("cute.cu"), gpu.arch
    if arch == 90:  # in one compilation, because most of its time goes on the headers
        text, arch = text + source("cute_wgmma.cu"), "90a"
    return gpu.load(compile_cubin(text, arch, "-default-device", *cutlass_headers))


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_right(gpu, module, name):
    arch, operand, bounds, total = PRODUCTS[name]
    if gpu.arch < arch:
        pytest.skip(f"needs sm_{arch}")
    rng = np.random.default_rng(0)
    (a, b), c = rng.integers(*bounds, (2, 32, 64)), rng.integers(-99, 99, (32, 32))
    module.run(name, a.astype(operand), b.astype(operand), out := c.astype(total))
    assert (out == a @ b.T + c).all()


@pytest.fixture
def warpgroup_module(gpu, module):
    if gpu.arch != 90:
        pytest.skip("needs sm_90")
    return module


def warpgroup_product(module, name, accumulates):
    """Checks the product, and gives B's descriptor without its address."""
    n, k, sign = WARPGROUP_PRODUCTS[name]
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-99, 99, shape) for shape in ((64, k), (n, k), (64, n)))
    out, descriptor = c.astype("f4"), np.zeros(1, "u8")
    module.run(name, a.astype("f2"), b.astype("f2"), out, np.int32(accumulates), descriptor, block=128)
    assert (out == sign * a @ b.T + accumulates * c).all()
    return descriptor.item()


@pytest.mark.parametrize("accumulates", [0, 1])
@pytest.mark.parametrize("name", WARPGROUP_PRODUCTS)
def test_a_warpgroup_product_is_right(warpgroup_module, name, accumulates):
    warpgroup_product(warpgroup_module, name, accumulates)


def test_without_a_swizzle_the_leading_offset_is_along_k_and_the_stride_along_n(warpgroup_module):
    assert warpgroup_product(warpgroup_module, "registers", 1) == (128 // 16) << 16 | (512 // 16) << 32


def test_subnormal_operands_count(module):
    a, b = np.random.default_rng(0).integers(16, size=(2, 32, 64))
    module.run("m16n8k8", a.astype("u2").view("f2"), b.astype("f2"), out := np.zeros((32, 32), "f4"))
    assert (out * 2**24 == a @ b.T).all()


def test_movmatrix_transposes(module):
    tile = np.arange(64, dtype=np.uint16).reshape(8, 8)
    module.run("transpose", out := tile.copy())
    assert (out == tile.T).all()


def test_a_ring_of_bulk_copies_delivers_each_tile_once(gpu, module):
    if gpu.arch < 90:
        pytest.skip("needs sm_90")
    x = np.random.default_rng(0).integers(999, size=(9, 32), dtype=np.int32)
    module.run("ring", x, out := np.zeros(32, np.int32), np.int32(9), block=64)
    assert (out == np.arange(1, 10) @ x).all()
