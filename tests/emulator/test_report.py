"""The counts in the report, and the emulator's deliberate hostility."""

import json

import pytest

from tests.emulator.harness import emulate_python
from tests.emulator.kernels import line_of, source

SOURCE = source("counted.cu")
LOAD = "from tests.emulator.kernels import source\ngpu = Gpu()\nmodule = gpu.compile(source('counted.cu'))\n"


def counts(code, options=""):
    run = emulate_python(options, LOAD + code)
    assert run.status == 0, run.stderr
    return run.report


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (8, 32)])
def test_bytes_and_sectors_are_counted_by_source_line(stride, sectors):
    report = counts(f"module.run('gather', *np.zeros((2, 256), 'f4'), np.int32({stride}))", "--lines")
    place = f"kernel.cu:{line_of(SOURCE, '// the load')} in kernel.cu:{line_of(SOURCE, '// the call')}"
    for part in (report, report["kernels"]["gather"], report["lines"][place]):
        assert (part["global_bytes_read"], part["global_sectors_read"]) == (128, sectors)
    assert report["global_bytes_written"] == 128
    assert report["warp_instructions"] == sum(line["warp_instructions"] for line in report["lines"].values())


@pytest.mark.parametrize(
    ("stride", "word_conflicts", "vector_conflicts"), [(0, 0, 0), (1, 0, 0), (2, 1, 4), (32, 31, 28)]
)
def test_bank_conflicts_are_the_extra_passes(stride, word_conflicts, vector_conflicts):
    wide = ("vectors", "tiles", "copies")
    kernels = counts(f"for k in 'words', *{wide}: module.run('shared_' + k, np.int32({stride}))")["kernels"]
    assert kernels["shared_words"]["shared_bank_conflicts"] == word_conflicts
    for name in wide:
        assert kernels[f"shared_{name}"]["shared_bank_conflicts"] == vector_conflicts


def test_launches_products_and_driver_calls_are_counted():
    report = counts("for n in 2, 5: module.run('products', np.int32(n), grid=3, block=64)")
    assert report["launches"] == report["driver_calls"]["cuLaunchKernel"] == 2
    assert report["mma_instructions"] == (2 + 5) * 3 * 2


def test_fresh_memory_and_copies_in_flight_are_poison():
    report = counts("""
fresh = np.uint64(int(check(driver.cuMemAlloc(100))))
module.run("read_fresh_memory", fresh, np.full(4, 7, "u4"), out := np.zeros(4, "u4"), block=1)
assert out.tolist() == [0xFFFFFFFF] * 3 + [7], out
""")
    assert report["global_bytes_read"] == 4 + 16
    assert report["leaked_bytes"] == 100


def test_the_seed_alone_chooses_the_schedule():
    code = "module.run('unsynchronised', *(a := np.zeros((2, 64), 'i4')), grid=64, block=1)\n"
    code += "print(a[1].tolist())"
    first, again, other = (
        json.loads(emulate_python(f"--seed {seed}", LOAD + code).stdout) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert set(first) == {0, 1}
