"""Tensor-core fragments and the mbarrier protocol, as CuTe and CUTLASS lay them out."""

import numpy as np
import pytest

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


@pytest.fixture(scope="module")
def module(gpu, cutlass_headers):
    return gpu.compile(source("cute.cu"), "-default-device", *cutlass_headers)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_right(gpu, module, name):
    arch, operand, bounds, total = PRODUCTS[name]
    if gpu.arch < arch:
        pytest.skip(f"needs sm_{arch}")
    rng = np.random.default_rng(0)
    (a, b), c = rng.integers(*bounds, (2, 32, 64)), rng.integers(-99, 99, (32, 32))
    module.run(name, a.astype(operand), b.astype(operand), out := c.astype(total))
    assert (out == a @ b.T + c).all()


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
