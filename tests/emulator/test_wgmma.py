"""A correct wgmma pipeline gives the bits of mma.sync, and each way of breaking it is reported."""

import pytest

from tests.emulator.harness import emulate_each, emulate_python
from tests.emulator.kernels import source

pytestmark = pytest.mark.slow

SOURCE = source("wgmma.cu")
FENCE, COMMIT, LAST_WAIT = "fence();  // loaded", "commit();  // both", "wait<0>();  // last"
PROXY_FENCE, COPY_WAIT = 'PTX("fence.proxy.async.shared::cta;" ::);', 'PTX("cp.async.wait_all;" ::);'
FIRST = "wgmma(sums[0], a[k], stage + 256 * k);"
UNFENCED = "no wgmma.fence lies between"

# What is replaced by what, and the cause that must be given.
MISUSES = {
    "no last wait": (LAST_WAIT, "", "an accumulator is read before the wait"),
    "a group left": (LAST_WAIT, "wait<1>();", "an accumulator is read before the wait"),
    "never committed": (COMMIT, "", "before the wait"),
    "accumulator written": (
        COMMIT,
        'commit(); PTX("ld.shared.f32 %0, [%1];" : "+f"(sums[0][0]) : "r"(stage));',
        "an accumulator is written before the wait",
    ),
    "A reloaded early": ("wait<1>();", "wait<2>();", "a register of A is written before the wait"),
    "a copy read": (
        COMMIT,
        'commit(); PTX("{.reg .f32 t; mov.f32 t, %0; st.global.f32 [%1], t;}" :: "f"(sums[0][0]), "l"(out));',
        "an accumulator is read before the wait",
    ),
    "accumulator zeroed": (
        COMMIT,
        'commit(); PTX("mov.f32 %0, 0f00000000;" : "+f"(sums[0][0]) :);',
        "an accumulator is written before the wait",
    ),
    "no fence": (FENCE, "", UNFENCED),
    "A changed after the fence": (FENCE, "fence(); pin(a[k]); a[k][0] ^= TID;", UNFENCED),
    "sums scaled after the fence": (FENCE, "wait<0>(); fence(); pin(sums[1]); sums[1][3] *= 3;", UNFENCED),
    "one warp apart": (FENCE, "fence(); if (TID / 32 == 1) commit();", "execute different wgmma"),
    "one warp more": (LAST_WAIT, "wait<0>(); if (TID < 32) fence();", "only 1 of a warpgroup's warps"),
    "descriptors by warp": (FIRST, "wgmma(sums[0], a[k], stage + TID / 32 * 16);", "different descriptors"),
    "descriptors by lane": (FIRST, "wgmma(sums[0], a[k], stage + TID % 2 * 16);", "the lanes of a warp"),
    "lanes gone": (LAST_WAIT, 'if (TID == 5) PTX("exit;" ::); wait<0>();', "all 128 threads"),
    "left in flight": (LAST_WAIT, 'if (tiles) PTX("exit;" ::);', "exited without waiting"),
    "B overwritten": (COMMIT, "commit(); dynamic[0].x = TID;", "changed between a wgmma and its wait"),
}
HARMLESS = {
    "copies in flight": (
        COMMIT,
        'commit(); PTX("{.reg .f32 t; mov.f32 t, %0; mov.f32 %0, t; mov.f32 t, 0f00000000;}" '
        ': "+f"(sums[0][0]) :);',
    ),
    "a copy after the fence": (
        FENCE,
        'fence(); PTX("{.reg .b32 t; mov.b32 t, %0; mov.b32 %0, t;}" : "+r"(a[k][0]) :);',
    ),
    "much static shared memory": (
        LAST_WAIT,
        "wait<0>(); __shared__ volatile int big[40][256]; for (auto& row : big) row[TID] = -1;",
    ),
}
RACES = {
    "no proxy fence": (PROXY_FENCE, "", "no fence.proxy.async"),
    "no proxy fence after the copies": (PROXY_FENCE, f"if (TID >= 32) {PROXY_FENCE}", "no fence.proxy.async"),
    "no proxy fence after the stores": (PROXY_FENCE, f"if (TID < 32) {PROXY_FENCE}", "no fence.proxy.async"),
    "proxy fence before the copies land": (
        f"{COPY_WAIT}\n    {PROXY_FENCE}",
        PROXY_FENCE + COPY_WAIT,
        "no fence.proxy.async",
    ),
    "copies not waited for": (COPY_WAIT, "", "the asynchronous copy has not been waited for"),
    "two stages": ("kStages = 3", "kStages = 2", "the wgmma has not been waited for"),
    "no wait while sitting out": ("wait<0>();  // idle", "", "the wgmma has not been waited for"),
}


def launch(old="", new="", times=1, offset=0, arch="90a"):
    assert not old or SOURCE.count(old) == 1, old
    return f"""
from tests.emulator.kernels import source
module = gpu.load(compile_cubin(source("wgmma.cu").replace({old!r}, {new!r}), {arch!r}))
size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
check(driver.cuFuncSetAttribute(module.function("pipeline"), size, {offset} + 3072))
rng = np.random.default_rng(0)
a, b = ((rng.normal(size=n) * 4.0 ** rng.integers(-9, 3, n)).astype("f2") for n in (5 * 4096, 5 * 512))
for _ in range({times}):  # each launch has its own schedule
    out = np.zeros((2, 256, 16), "f4")
    module.run("pipeline", a, b, out, np.int32(5), np.int32({offset}), block=256, shared={offset} + 3072)
    assert np.isfinite(out).all() and out.all() and (out[0] == out[1]).all()
"""


@pytest.fixture(scope="module")
def misused():
    cases = {name: launch(*case[:2]) for name, case in (MISUSES | HARMLESS).items()}
    return emulate_each("", cases | {"overrun": launch(FIRST, "wgmma(sums[0], a[k], stage + 4096);")})


@pytest.fixture(scope="module")
def raced():
    return emulate_each("--races", {name: launch(old, new) for name, (old, new, _) in RACES.items()})


@pytest.mark.parametrize("offset", [0, 224 * 1024])
def test_the_pipeline_gives_the_bits_and_the_count_of_mma_sync(offset):
    run = emulate_python("--races", "gpu = Gpu()" + launch(times=10, offset=offset))
    assert run.status == 0, run.stderr
    steps = 2 * (4 * 5 + 4 * 4)  # by all warps, each of two products of 16 columns in both ways
    assert run.report["mma_instructions"] == 10 * (steps * 8 + 8 * 4)
    assert run.report["shared_bank_conflicts"] == 0


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_reported(misused, name):
    assert misused[name].startswith("emulator: wgmma misuse: ")
    assert MISUSES[name][2] in misused[name].splitlines()[0]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_is_no_misuse(misused, name):
    assert misused[name] == ""


def test_a_misuse_names_the_wgmma_and_the_other_use(misused):
    _, wgmma, use, *_ = misused["accumulator written"].splitlines()
    assert "wgmma.mma_async" in wgmma
    assert "ld.shared.f32" in use


def test_a_matrix_must_lie_in_shared_memory(misused):
    assert misused["overrun"].startswith("emulator: out of bounds: ")


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_reported(raced, name):
    assert raced[name].startswith("emulator: race: ")
    assert RACES[name][2] in raced[name].splitlines()[0]


PTX = ".version 8.0\n.target sm_{}\n.address_size 64\n.entry k() {{\nwgmma.fence.sync.aligned;\n}}\0"


def test_only_sm_90a_has_wgmma():
    cases = {
        target: f"gpu.load({PTX.format(target).encode()!r}).run('k', block=128)" for target in ("90", "90a")
    }
    printed = emulate_each("", cases)
    assert printed["90a"] == ""
    assert "unsupported PTX: wgmma needs the target sm_90a" in printed["90"]


def test_sm_90a_does_not_load_on_a_later_card():
    cases = {"cubin": launch()} | {
        target: f"gpu.load({PTX.format(target).encode()!r})" for target in ("90", "90a")
    }
    printed = emulate_each("--arch sm_100", cases)
    assert printed["cubin"] == printed["90a"] == "CUDA_ERROR_NO_BINARY_FOR_GPU\n"
    assert printed["90"] == ""
