"""The context that a command creates beside its imports, on the emulator."""

import subprocess
import sys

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


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stderr == ""
    return done.stdout


def test_the_imports_beside_it_leave_the_environment_alone():
    script = """
import sys
from monokernel.early_context import early_context

with early_context("cuda:9999"):
    sys.addaudithook(lambda event, details: event in ("os.putenv", "os.unsetenv") and print(details))
    import monokernel.runtime.engine, monokernel.runtime.backends.cuda.device, tokenizers
"""
    assert python(script) == ""


def test_ctrl_c_still_waits_for_the_driver():
    script = """
import os, signal, time
from monokernel import early_context as early

def slow_driver(name):
    time.sleep(0.1), os.kill(os.getpid(), signal.SIGINT), time.sleep(0.2), print("driver")
    raise OSError

early.ctypes.CDLL = slow_driver
try:
    with early.early_context("cuda"):
        early.wait()
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python(script) == "driver\ninterrupted\n"


def test_a_tokenizer_loads_after_the_main_thread_has_returned():
    script = """
import threading
from monokernel.loader.model import load_model

def load():
    threading.main_thread().join()
    print(bool(load_model("synthetic:tiny").tokenizer.encode_prompt("hello")))

threading.Thread(target=load).start()
"""
    assert python(script) == "True\n"
