"""Shuffles, the grid barrier and asynchronous copies, as NVIDIA's own libraries use them."""

import numpy as np
import pytest

from tests.emulator.kernels import source

THREADS = 128


@pytest.fixture(scope="module")
def module(gpu, cuda_headers):
    return gpu.compile(source("cccl.cu"), *cuda_headers)


def test_cub_scans_reduces_and_sorts(module):
    x = np.random.default_rng(0).integers(-9999, 9999, THREADS, dtype=np.int32)
    sums, total, ordered = np.zeros_like(x), np.zeros(1, np.float32), np.zeros_like(x)
    module.run("scan_reduce_sort", x, sums, total, ordered, block=THREADS)
    assert (sums == x.cumsum()).all()
    assert total[0] == x.sum()
    assert (ordered == np.sort(x)).all()


def test_grid_sync_orders_all_blocks(gpu, module):
    start = np.arange(gpu.sms * THREADS, dtype=np.int32)
    module.run("rotate", data := start.copy(), np.int32(5), grid=gpu.sms, block=THREADS, cooperative=True)
    assert (data == np.roll(start, -5 * THREADS) + 5).all()


def test_memcpy_async_lands_by_the_end_of_its_barrier_phase(module):
    x = np.arange(5 * THREADS, dtype=np.int32).reshape(5, THREADS)
    module.run("reverse_tiles", x, out := np.zeros_like(x), np.int32(5), block=THREADS)
    assert (out == x[:, ::-1]).all()
