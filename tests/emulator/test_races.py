"""Each correct pattern passes --races, and fails it once any part of its synchronisation is taken away."""

import pytest

from tests.emulator.harness import emulate_each, emulate_python
from tests.emulator.kernels import line_of, pattern, pattern_names

ACROSS = "no release and acquire of scope .gpu"
WITHIN = "no barrier, and no release and acquire"
NARROW = "the scope .cta does not reach"
UNAWAITED = "has not been waited for"
COPY = "the asynchronous copy"  # whichever of the two accesses came first
UNFENCED = "no fence.proxy.async"

# The pattern, what is replaced by what, and the cause that must be given.
BREAKAGES = {
    "missing release": ("message", "release.gpu", "relaxed.gpu", ACROSS),
    "missing acquire": ("message", "acquire.gpu", "relaxed.gpu", ACROSS),
    "narrow release": ("message", "release.gpu", "release.cta", NARROW),
    "narrow acquire": ("message", "acquire.gpu", "acquire.cta", NARROW),
    "weak flag": ("message", '"release.gpu"', '"weak"', ACROSS),
    "non-coherent load": ("message", '"weak"', '"global.nc"', "ld.global.nc may only read"),
    "missing release fence": ("fenced_message", 'FENCE("acq_rel.gpu");', "", ACROSS),
    "missing acquire fence": ("fenced_message", 'FENCE("sc.gpu");', "", ACROSS),
    "narrow release fence": ("fenced_message", "acq_rel.gpu", "acq_rel.cta", ACROSS),
    "narrow acquire fence": ("fenced_message", "sc.gpu", "sc.cta", ACROSS),
    "write after the fence": ("fenced_message", "ADD(", "data[0] = 8; ADD(", ACROSS),
    "red does not acquire": ("relay", "atom.relaxed.gpu.add.u32 %0,", "red.relaxed.gpu.add.u32", ACROSS),
    "no block barrier before arriving": ("grid_barrier", "__syncthreads();  // before", "", ACROSS),
    "no block barrier after waiting": ("grid_barrier", "__syncthreads();  // after", "", ACROSS),
    "grid barrier without acquire": ("grid_barrier", 'LOAD("acquire.gpu", flags);', "", ACROSS),
    "grid barrier without release": ("grid_barrier", "release.gpu", "relaxed.gpu", ACROSS),
    "tag read in halves": (
        "tagged_word",
        "ld.relaxed.gpu.b64 %0, [%1];",
        "{.reg .b32 a, b; ld.relaxed.gpu.v2.b32 {a, b}, [%1]; mov.b64 %0, {a, b};}",
        "different sizes",
    ),
    "lock without acquire": ("lock", "__threadfence();  // acquire", 'PTX("" ::);', "no release and acquire"),
    "lock without release": ("lock", "__threadfence();  // release", 'PTX("" ::);', "no release and acquire"),
    "block-scoped atomics": ("histogram", "atomicAdd", "atomicAdd_block", NARROW),
    "shared byte": ("neighbouring_bytes", "64 + TID]", "63 + TID]", ACROSS),
    "two values from a warp": ("one_value_from_a_warp", "= 5", "= TID", WITHIN),
    "one value from two warps": ("one_value_from_a_warp", "TID < 32", "TID < 64", WITHIN),
    "missing bar.sync": ("block_exchange", "__syncthreads();  // filled", "", WITHIN),
    "missing bar.sync before reuse": ("block_exchange", "__syncthreads();  // drained", "", WITHIN),
    "shuffle in place of syncwarp": ("warp_exchange", "__syncwarp()", "__shfl_sync(~0u, 0, 0)", WITHIN),
    "syncwarp of each half": (
        "warp_exchange",
        "__syncwarp()",
        "__syncwarp(TID & 16 ? 0xffff0000 : 0xffff)",
        WITHIN,
    ),
    "write after bar.arrive": (
        "named_barrier",
        '"bar.arrive 1, 64;" ::);',
        '"bar.arrive 1, 64;" ::); tile[TID] = 1;',
        WITHIN,
    ),
    "too many groups left": ("async_copy", "WAIT(1)", "WAIT(2)", UNAWAITED),
    "missing wait": ("async_copy", "WAIT(0);", "", UNAWAITED),
    "another thread's copy": ("async_copy", "__syncthreads();  // filled", "", COPY),
    "early refill": ("async_copy", "__syncthreads();  // drained", "", COPY),
    "missing mbarrier wait": ("async_copy_with_mbarrier", "wait(full, 0);", "", COPY),
    "unpublished mbarrier": (
        "async_copy_with_mbarrier",
        "__syncthreads();",
        'if (!TID) STORE("relaxed.cta", flags + blockIdx.x, 1); '
        'while (!LOAD("relaxed.cta", flags + blockIdx.x));',
        WITHIN,
    ),
    "bulk data read early": (
        "bulk_ring",
        "wait(full, round & 1);  // consumer",
        'LOAD("weak", tile); wait(full, round & 1);',
        COPY,
    ),
    "bulk buffer refilled early": ("bulk_ring", "arrive(empty);", 'arrive(empty); LOAD("weak", tile);', COPY),
    "refill without proxy fence": ("bulk_ring", 'if (round) FENCE("proxy.async.shared::cta");', "", UNFENCED),
    "mbarrier without proxy fence": ("bulk_ring", 'FENCE("proxy.async");', "", UNFENCED),
    "fresh data without proxy fence": (
        "bulk_copy_of_fresh_data",
        'FENCE("proxy.async.global");',
        "",
        UNFENCED,
    ),
    "proxy fence on the wrong space": (
        "bulk_copy_of_fresh_data",
        "async.global",
        "async.shared::cta",
        UNFENCED,
    ),
}


def launch(name, old="", new="", times=1):
    return f"""
from tests.emulator.kernels import pattern
module = gpu.compile(pattern({name!r}, {old!r}, {new!r}))
for _ in range({times}):  # each launch has its own schedule
    arrays = np.zeros((4, 256), np.uint32)
    module.run({name!r}, *arrays, grid=2, block=64, cooperative=True)
"""


@pytest.fixture(scope="module")
def printed():
    correct = {name: launch(name, times=20) for name in pattern_names()}
    return emulate_each("--races", correct | {name: launch(*case[:3]) for name, case in BREAKAGES.items()})


@pytest.mark.parametrize("name", pattern_names())
def test_a_correct_pattern_passes(printed, name):
    assert printed[name] == ""


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_pattern_is_reported(printed, name):
    assert printed[name].startswith("emulator: race: ")
    assert BREAKAGES[name][3] in printed[name].splitlines()[0]


def test_a_race_names_both_lines_blocks_and_threads(printed):
    source = pattern("message")
    write, read = printed["missing release"].splitlines()[1:3]
    assert write.startswith(f"  write by block 0, thread 0 at kernel.cu:{line_of(source, 'data[0] = 7')}:")
    assert read.startswith(f"  read by block 1, thread 0 at kernel.cu:{line_of(source, 'out[0] =')}")


def test_a_race_that_gives_the_right_result_fails_only_with_the_flag():
    code = "gpu = Gpu()" + launch("message", "release.gpu", "relaxed.gpu") + "assert arrays[3, 0] == 7"
    assert emulate_python("", code).status == 0
    checked = emulate_python("--races", code)
    assert checked.status != 0
    assert [fault["kind"] for fault in checked.report["faults"]] == ["race"]
