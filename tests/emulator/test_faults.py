"""The faults that are reported whether or not --races is given."""

import pytest

from tests.emulator.harness import emulate_each, emulate_python
from tests.emulator.kernels import line_of, source

SOURCE = source("faults.cu")

# The kind of each kernel's fault, and what its message must say.
KERNEL_FAULTS = {
    "global_overrun": ("out of bounds", "offset 256 of an allocation of 256 bytes", "block 1, thread 63"),
    "null_pointer": ("out of bounds", "global address 0x0, in no live allocation"),
    "dynamic_shared_overrun": ("out of bounds", "read of 4 bytes at shared", "thread 63"),
    "static_shared_overrun": ("out of bounds", "write of 4 bytes at shared", "thread 63"),
    "constant_overrun": ("out of bounds", "constant address 0x10"),
    "misaligned_vector": ("misaligned access", "not aligned to 16", "CUDA_ERROR_MISALIGNED_ADDRESS"),
    "misaligned_bulk_copy": ("misaligned access", "not aligned to 16"),
    "copy_left_in_flight": ("copy in flight", "exited without waiting"),
    "uninitialised_mbarrier": ("mbarrier misuse", "has not been initialised"),
    "endless_spin": ("deadlock", "thread 5", "spins on global", "offset 12", "waits at barrier 0"),
    "missing_arrival": ("deadlock", "waits on the mbarrier", "1 of 65 arrivals"),
    "barrier_count_too_high": ("deadlock", "waits at barrier 1, where 2 of 3 warps have arrived"),
    "barrier_in_both_branches": ("divergent barrier", "thread 0", "thread 1"),
    "barrier_in_one_branch": ("divergent barrier", "went past a barrier"),
    "barrier_in_uneven_loop": ("divergent barrier", "went past a barrier"),
    "absent_from_own_mask": ("divergent barrier", "member mask", "thread 16"),
    "traps": ("trap", "thread 9"),
    "unknown_opcode": ("unsupported PTX", "discard.global.L2"),
    "unknown_modifier": ("unsupported PTX", "the modifier .f4e"),
}
SOUND_KERNELS = ("early_return", "spin_with_deadline", "long_loop_on_one_word")

LOAD = """
from tests.emulator import kernels
if not hasattr(kernels, "cubin"):
    kernels.cubin = compile_cubin(kernels.source("faults.cu"), gpu.arch)
module, words, one = gpu.load(kernels.cubin), np.zeros(64, np.uint32), np.uint32(1)
"""

# What the host does wrong, the kind of fault, and the error that the call returns.
HOST_FAULTS = {
    "grid": (
        "module.run('early_return', words, one, grid=9, block=1024, cooperative=True)",
        "cooperative grid too large",
        "COOPERATIVE_LAUNCH_TOO_LARGE",
    ),
    "not opted in": (
        "module.run('early_return', words, one, shared=49153)",
        "too much shared memory",
        "INVALID_VALUE",
    ),
    "beyond the card": (
        "size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;"
        "check(driver.cuFuncSetAttribute(module.function('early_return'), size, 227 * 1024 + 1))",
        "too much shared memory",
        "INVALID_VALUE",
    ),
    "block": ("module.run('early_return', words, one, block=1025)", "invalid launch", "INVALID_VALUE"),
    "no context": ("check(driver.cuCtxPopCurrent()); upload(words)", "no current context", "INVALID_CONTEXT"),
    "other thread": (
        "import concurrent.futures as f; f.ThreadPoolExecutor().submit(upload, words).result()",
        "no current context",
        "INVALID_CONTEXT",
    ),
    "long copy": (
        "check(driver.cuMemcpyHtoD(int(upload(words[:8])), words.ctypes.data, 33))",
        "out of bounds",
        "INVALID_VALUE",
    ),
    "freed twice": (
        "p = int(upload(words)); driver.cuMemFree(p); check(driver.cuMemFree(p))",
        "invalid free",
        "INVALID_VALUE",
    ),
    "use after free": (
        "p = upload(words); driver.cuMemFree(int(p)); module.run('early_return', p, one, shared=256)",
        "out of bounds",
        "ILLEGAL_ADDRESS",
    ),
}


@pytest.fixture(scope="module")
def printed():
    cases = {
        name: f"module.run({name!r}, words, one, grid=2, block=64, shared=256)"
        for name in (*KERNEL_FAULTS, *SOUND_KERNELS)
    }
    cases |= {name: code for name, (code, _, _) in HOST_FAULTS.items()}
    return emulate_each("", {name: LOAD + code for name, code in cases.items()})


@pytest.mark.parametrize("name", KERNEL_FAULTS)
def test_a_kernel_fault_is_reported_with_its_place(printed, name):
    kind, *details = KERNEL_FAULTS[name]
    _, found, message = printed[name].partition(f"emulator: {kind}: ")
    assert found, printed[name]
    place = f"kernel.cu:{line_of(SOURCE, '// ' + name)}" if f"// {name}" in SOURCE else "kernel.cu:"
    for detail in (*details, place):
        assert detail in message


@pytest.mark.parametrize("name", HOST_FAULTS)
def test_a_host_fault_is_reported_and_returned(printed, name):
    _, kind, error = HOST_FAULTS[name]
    assert printed[name].startswith(f"emulator: {kind}: ")
    assert printed[name].endswith(f"CUDA_ERROR_{error}\n")


def test_threads_may_return_before_a_barrier(printed):
    assert printed["early_return"] == ""


def test_a_long_loop_that_ends_is_no_deadlock(printed):
    assert "deadlock" not in printed["long_loop_on_one_word"]


def test_a_kernels_own_deadline_comes_before_the_deadlock_report(printed):
    assert printed["spin_with_deadline"].startswith(
        "emulator: note: every thread of spin_with_deadline is waiting"
    )
    assert "CUDA_ERROR" not in printed["spin_with_deadline"]


def test_a_fault_fails_the_run_even_if_the_command_ignores_it():
    run = emulate_python("", "driver.cuInit(0); driver.cuMemAlloc(8)")
    assert run.status == 1
    assert "no current context: cuMemAlloc" in run.stderr
