"""Launches the kernels of csrc/probes/doctor.cu."""

from __future__ import annotations

import time
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from monokernel.jit.compiler import Program, compile_programs
from monokernel.jit.header import kernel_header
from monokernel.jit.plan import Plan
from monokernel.jit.structs import COUNTERS, LAUNCH, MAILBOX, Struct, enum_source, workspace_structs
from monokernel.runtime.backends.cuda.driver import Gpu, Kernel
from monokernel.runtime.backends.cuda.executor import POLL_LIMIT

#: Whether a check passed, and what it saw.
Verdict = tuple[bool, str]
Words = NDArray[np.uint32]

Probe = IntEnum(
    "Probe",
    "PROBE_CONVERT PROBE_SUBNORMALS PROBE_BITS PROBE_FAST_MATH PROBE_MMA PROBE_SHUFFLES "
    "PROBE_LOADS PROBE_SHARED_ATOMICS PROBE_HOST_MEMORY",
)
_JOB = Struct("Doctor", "Launch launch", "uint4* packets", "u64* counts", "u32 argument", uses=[LAUNCH])
#: Keeps a launch far below a display's watchdog.
_MOST_ROUNDS = 2**16
#: The most that a stress test reports.
_COUNTS = 3


def program(plan: Plan) -> Program:
    config = kernel_header(plan, 8, extra=[enum_source(Probe), _JOB.source])
    return Program("probes/doctor.cu", config, plan.arch)


class Kernels:
    """They are compiled with the plan's configuration, so the barrier under test is the kernel's own."""

    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        self._gpu, self._plan = gpu, plan
        cubin = compile_programs([program(plan)])[0].cubin
        self._primitive = gpu.load(cubin, "primitive", 32)
        threads = 32 * plan.tuning.warps
        self._tear = gpu.load(cubin, "tear_words", threads)
        self._soak = gpu.load(cubin, "soak_barrier", threads, plan.shared_bytes)

        view, mailbox = gpu.allocate_mapped(MAILBOX.dtype.itemsize)
        self.mailbox = np.frombuffer(view, MAILBOX.dtype)[0]
        self._layout = workspace_structs(plan)[1]
        self._workspace = gpu.allocate(self._layout.dtype.itemsize)
        self._word_bytes = 8 * plan.blocks * threads
        self._words, self._counts = gpu.allocate(self._word_bytes), gpu.allocate(8 * _COUNTS)
        self._job = job = np.zeros((), _JOB.dtype)
        job["packets"], job["counts"] = self._words, self._counts
        launch = job["launch"]
        launch["workspace"], launch["mailbox"], launch["poll_limit"] = self._workspace, mailbox, POLL_LIMIT

    def apply(self, probe: Probe, a: Words, b: Words) -> Words:
        """Operands and result are four words for each of a warp's lanes."""
        self._gpu.write(self._words, np.stack([a, b]))
        self._job["argument"] = probe
        self._primitive.launch(1, self._job.ctypes.data)
        return self._gpu.read(self._words + a.nbytes + b.nbytes, (32, 4), np.uint32)

    def tear_words(self, seconds: float) -> Verdict:
        """The tagged hand-over needs a 128-bit access to be atomic, which the ISA's memory model omits.

        With barriers too, attention's partial results are polled. Their tag is a word's last part.
        """
        torn, changes, early = self._stress(self._tear, seconds)
        if early:
            return False, f"{torn:,} reads were torn, and in {early:,} a tag came before its values"
        if torn and not self._plan.tuning.tagged:
            return True, f"{torn:,} reads were torn, but in an order that this card's kernel allows"
        return not torn and changes > 0, f"{torn:,} torn among {changes:,} reads that met a new value"

    def soak_barrier(self, seconds: float) -> Verdict:
        stale, barriers, _ = self._stress(self._soak, seconds)
        return not stale, f"{stale:,} stale reads in {barriers:,} barriers, across the counter's wrap"

    def _stress(self, kernel: Kernel, seconds: float) -> list[int]:
        """Runs ever longer launches until the time is up, and returns the kernel's counts."""
        gpu, blocks, layout = self._gpu, self._plan.blocks, self._layout
        gpu.zero(self._counts, 8 * _COUNTS)
        deadline, rounds = time.monotonic() + seconds, 16
        while True:
            gpu.zero(self._words, self._word_bytes)
            start = np.array([2**32 - 1 - rounds // 2 * blocks], np.uint32)
            for offset in layout.offset("barrier"), layout.offset("counters") + COUNTERS.offset("barriers"):
                gpu.write(self._workspace + offset, start)
            self._job["argument"] = rounds
            kernel.launch(blocks, self._job.ctypes.data, cooperative=True)
            counts = gpu.read(self._counts, (_COUNTS,), np.uint64)
            if time.monotonic() > deadline:
                return [int(count) for count in counts]
            rounds = min(2 * rounds, _MOST_ROUNDS)
