"""The context that a command creates beside its imports, on the emulator."""

import pytest

from tests.csrc.emulate import emulate

OPEN = """
import sys
from monokernel import MonokernelError
from monokernel.early_context import early_context

with early_context(sys.argv[1]):
    from monokernel.runtime.backends.cuda.driver import Gpu, api

    try:
        Gpu(int(sys.argv[2])).close()
        print(api().cuDevicePrimaryCtxRelease(0)[0].name)
    except MonokernelError as error:
        print(error)
"""


def run(device, index=0, options=""):
    """What it printed, and how often the context was retained and released."""
    outcome = emulate(options, "-c", OPEN, device, index)
    assert (outcome.status, outcome.stderr) == (0, "")
    calls = outcome.report["driver_calls"]
    return outcome.stdout, *(calls.get(f"cuDevicePrimaryCtx{name}", 0) for name in ("Retain", "Release"))


@pytest.mark.parametrize(("device", "references"), [("auto", 2), ("cuda:0", 2), ("cuda:7", 1), ("cpu", 1)])
def test_an_open_gpu_holds_the_only_reference_so_one_more_release_finds_none(device, references):
    assert run(device) == ("CUDA_ERROR_INVALID_CONTEXT\n", references, references + 1)


def test_a_context_that_no_gpu_takes_is_released_after_the_block():
    printed, *counts = run("cuda", index=7)
    assert "There is no GPU 7" in printed and counts == [1, 1]


def test_a_failure_is_left_for_the_gpu_to_explain():
    printed, *counts = run("cuda", options="--fail cuDevicePrimaryCtxRetain=OUT_OF_MEMORY")
    assert "Free some GPU memory" in printed and counts == [2, 0]
