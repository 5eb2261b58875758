"""Ordinary CUDA C, and the driver calls around it."""

import math
import time

import numpy as np
import pytest
from cuda.bindings import driver

from tests.emulator.gpu import DriverError, check, compile_cubin, mapped_words, upload
from tests.emulator.kernels import source


@pytest.fixture(scope="module")
def module(gpu):
    return gpu.compile(source("language.cu"))


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def test_lanes_that_diverge_through_calls_and_loops_meet_again(module):
    module.run("diverge", out := np.zeros(64, np.int32), block=64)
    steps = [collatz_steps(t + 1) if t % 3 else -collatz_steps(2 * t + 1) for t in range(64)]
    assert out.tolist() == [steps[t ^ 1] for t in range(64)]


def test_each_lane_takes_its_own_entry_of_a_jump_table(module):
    module.run("jump_table", out := np.zeros(6, np.int32), block=6)
    assert out.tolist() == [111, 110, 100] * 2


def test_one_generic_load_reaches_every_state_space(module):
    table = np.array((-7, 3 * np.arange(380)), np.dtype([("tag", "i1"), ("values", "i4", 380)], align=True))
    module.run("state_spaces", table, out := np.zeros(32, np.int64))
    assert out.tolist() == [
        [33 * t, 1031 - t, -t % 8, 100][t % 4] + [0, -1, 4, -9, 16, 0][t % 6] + [-5, 2**40][t % 2] - 7
        for t in range(32)
    ]


def test_every_thread_of_a_three_dimensional_grid_runs_once(module):
    module.run("coordinates", out := np.zeros((210, 42), np.int32), grid=(5, 6, 7), block=(7, 3, 2))
    assert (out == 1 + np.arange(42)).all()


def test_warp_primitives_respect_widths_and_masks(gpu, module):
    x, t = np.random.default_rng(0).integers(-4, 5, 64, dtype=np.int32), np.arange(64)
    module.run("warp_primitives", x, out := np.zeros((8, 64), np.int32), block=64)
    warps, bit = x.reshape(2, 32)[t // 32], 1 << np.arange(32)
    assert (out[0] == x[np.where(t % 8 >= 3, t - 3, t)]).all()
    assert (out[1] == x[np.where(t % 16 < 11, t + 5, t)]).all()
    assert (out[2] == x[t // 4 * 4 + 2]).all()
    assert (out[3].view(np.uint32) == (warps > 0) @ bit).all()
    assert (out[4].view(np.uint32) == (warps == x[:, None]) @ bit).all()
    assert (out[5] == (x > -4).reshape(16, 4).all(1).repeat(4)).all()
    assert (out[6] == (x > 0).sum()).all()
    assert gpu.arch < 80 or (out[7] == x.reshape(16, 4).min(1).repeat(4)).all()


def test_the_maths_library_is_accurate(module):
    x = np.geomspace(1e-6, 5e5, 256).astype(np.float32)
    module.run("library_maths", x, out := np.zeros((7, 256), np.float32), block=256)
    wide = x.astype(np.float64)
    expected = [
        np.log(wide),
        np.log1p(wide),
        np.exp((-x / np.float32(1e4)).astype(np.float64)),
        np.sin(wide),
        wide**1.5,
    ]
    np.testing.assert_allclose(out, [*expected, [math.erf(v) for v in wide], np.cos(wide)], rtol=5e-7)


def test_a_128_bit_word_keeps_its_halves_in_order(module):
    module.run("swap_halves", words := np.arange(64, dtype=np.uint64) * 0x100000001)
    assert (words == (np.arange(64, dtype=np.uint64) ^ 1) * 0x100000001).all()


def test_a_short_async_copy_is_filled_with_zeros(gpu, module):
    if gpu.arch < 80:
        pytest.skip("needs sm_80")
    data = np.arange(1, 17, dtype=np.uint8)
    module.run("copy_with_zero_fill", data, out := np.ones((17, 16), np.uint8), block=17)
    assert (out == np.tril(np.tile(data, (17, 1)), -1)).all()


def test_a_running_kernel_talks_with_the_host_and_later_work_waits_for_it(module):
    words, address = mapped_words(3)
    stream = check(driver.cuStreamCreate(1))
    start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
    module.function("poke")  # loading a kernel may wait for the running one
    check(driver.cuEventRecord(start, stream))
    module.launch("echo", address, block=1, stream=stream)
    module.launch("poke", address, np.uint64(8), block=1, stream=stream)
    check(driver.cuEventRecord(end, stream))
    try:
        for number in (1, 2, 3):
            words[0], deadline = number, time.monotonic() + 60
            while words[1] != 2 * number:
                assert time.monotonic() < deadline
        assert (
            driver.cuStreamQuery(stream)[0].name == driver.cuEventQuery(end)[0].name == "CUDA_ERROR_NOT_READY"
        )
        assert words[2] == 0
    finally:
        words[0] = 0xFFFFFFFF
    check(driver.cuStreamSynchronize(stream))
    assert words[2] == 42
    assert check(driver.cuEventElapsedTime(start, end)) > 0


def test_offsets_past_four_gibibytes_are_distinct(module):
    size, far = 5 << 30, (4 << 30) + 3
    base, out = int(check(driver.cuMemAlloc(size))), np.zeros(2, np.uint8)
    check(driver.cuMemsetD8(base, 0, size))
    module.run("poke", np.uint64(base), np.uint64(far), block=1)
    for i, offset in enumerate((3, far)):
        check(driver.cuMemcpyDtoH(out[i:].ctypes.data, base + offset, 1))
    check(driver.cuMemFree(base))
    assert out.tolist() == [0, 42]


def test_queued_fills_and_copies_run_in_order():
    data, out = np.arange(8, dtype=np.uint32), np.zeros(8, np.uint32)
    a, b, stream = int(upload(out)), int(upload(out)), check(driver.cuStreamCreate(0))
    check(driver.cuMemcpyHtoDAsync(a, data.ctypes.data, 32, stream))
    data[:] = 0  # pageable memory is free again once the call returns
    check(driver.cuMemsetD32Async(a + 8, 99, 2, stream))
    check(driver.cuMemcpyDtoDAsync(b, a, 32, stream))
    check(driver.cuMemcpyDtoHAsync(out.ctypes.data, b, 32, stream))
    check(driver.cuStreamSynchronize(stream))
    assert out.tolist() == [0, 1, 99, 99, 4, 5, 6, 7]


def test_ordinary_errors_are_returned(gpu, module):
    with pytest.raises(DriverError, match="NOT_FOUND"):
        module.function("absent")
    with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
        check(driver.cuMemAlloc(1 << 42))
    with pytest.raises(DriverError, match="NO_BINARY_FOR_GPU"):
        gpu.load(compile_cubin("__global__ void k() {}", 75 if gpu.arch >= 80 else 80))
