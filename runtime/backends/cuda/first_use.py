"""The check of a build when it first meets a card and a driver, and the retreat to the plain forms."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial

from monokernel.errors import MonokernelError
from monokernel.jit.builds import Build
from monokernel.jit.compiler import Program, compile_plan, compile_plans, step_kernel
from monokernel.jit.plan import Plan
from monokernel.limits import MAX_ROWS
from monokernel.progress import notice, progress
from monokernel.runtime.backends.cuda import card, trials
from monokernel.runtime.backends.cuda.driver import DriverError, Gpu
from monokernel.runtime.backends.cuda.executor import Executor
from monokernel.runtime.backends.cuda.verdicts import Verdict, Verdicts, digest
from monokernel.runtime.doctor.kernels import Kernels, program
from monokernel.runtime.doctor.primitives import PRIMITIVES, check_primitive

#: For each of the two stress tests. Their launches double in length, so the last may take as long again.
STRESS_SECONDS = 0.1
#: A wait in the check's short steps gives up sooner than in use. Polling L2 this often takes about a
#: second, and polling shared memory under a tenth of that.
POLL_LIMIT = 2**21

#: Puts the weights on the card, once, for contexts of up to this length. Returns their addresses.
Upload = Callable[[int], Mapping[str, int]]


class ContextRuinedError(MonokernelError):
    """A fast form faulted, and its verdict is stored. The message is for a process that cannot go on."""


class CheckFailure(Exception):
    """What a build did wrong, as a sentence, and whether that left the context unusable."""

    def __init__(self, sentence: str, *, ruined: bool = False) -> None:
        super().__init__(sentence)
        self.ruined = ruined


def choose_build(wanted: Build, gpu: Gpu, upload: Upload) -> Build:
    """`wanted`, or else its plain forms, once it has passed on this card and driver.

    A failure of the plain forms is an error. It is never stored, so the next start tries again.
    """
    verdicts = Verdicts(card.identity(gpu))
    if (known := verdicts.load(_key(wanted))) == Verdict():
        return wanted
    check = _Check(replace(wanted.plan, tuning=wanted.plan.tuning.plain), gpu, upload)
    is_plain = wanted.plan.tuning == check.plain.tuning

    def verified(build: Build) -> Build:
        if check.run(build):
            verdicts.store(_key(build), Verdict())
        return build

    found = None
    if not is_plain and not known:
        try:
            return verified(wanted)
        except CheckFailure as failure:
            if failure.ruined:
                stored = _retreat(verdicts, wanted, gpu.name, failure)
                outcome = "get the plain forms. If they fail too, run `monokernel doctor`"
                raise ruin("The kernel's fast forms faulted in their", failure, stored, outcome) from failure
            found = failure
    plain = wanted if is_plain else Build(check.plain, compile_plans([check.plain]))
    if verdicts.load(_key(plain)) != Verdict():
        with check.refusing():
            verified(plain)
    if found:  # Only now is it clear that the plain forms were not the ones at fault.
        _retreat(verdicts, wanted, gpu.name, found)
    return plain


def programs(plan: Plan) -> Iterator[Program]:
    """What the check of this plan compiles, the slowest first."""
    yield step_kernel(replace(plan, tuning=plan.tuning.plain), MAX_ROWS).programs[0]
    yield program(plan)


def _retreat(verdicts: Verdicts, build: Build, name: str, failure: CheckFailure) -> bool:
    """Stores the failure and tells the user. Returns whether a later process will know of it."""
    stored = verdicts.store(key := _key(build), Verdict(str(failure)))
    again = f" Delete {verdicts.path(key)} to check again." if stored else ""
    notice(f"The kernel's fast forms failed on the {name}, so it uses the plain ones. {failure}{again}")
    return stored


def ruin(opening: str, failure: CheckFailure, stored: bool, outcome: str) -> ContextRuinedError:
    run = "Run" if stored else "Set MONOKERNEL_CACHE to a writable folder, so that this is kept, and run"
    return ContextRuinedError(
        f"{opening} check, and this process can use the GPU no more. {failure} "
        f"{run} the program again to {outcome}."
    )


def _key(build: Build) -> str:
    checks = json.dumps([[primitive.name for primitive in PRIMITIVES], list(trials.TRIALS)])
    return digest(checks.encode(), *(binary.cubin for binary in build.binaries))


class _Check:
    """Each run has a stream, a KV and a workspace of its own, and frees them. So it leaves no trace."""

    def __init__(self, plain: Plan, gpu: Gpu, upload: Upload) -> None:
        self.plain, self._index, self._card, self._upload = plain, gpu.index, gpu.name, upload

    def run(self, build: Build) -> bool:
        """Raises CheckFailure. False if the model's own numbers are not finite, which proves nothing."""
        expected = self._expected  # First, so that a card on which nothing runs is not held against `build`.
        self._try_primitives(build.plan)
        for name, bits in self._results(build, "Checking the kernel on this card").items():
            if bits and not expected[name]:
                raise self._refusal(f"The plain forms' results for {name} are not finite.")
            if bits != expected[name]:
                raise CheckFailure(
                    f"Its results for {name} differ from those of the plain kernel for 16 rows."
                )
        return all(expected.values())

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except CheckFailure as failure:
            raise self._refusal(str(failure)) from failure

    def _refusal(self, cause: str) -> MonokernelError:
        return MonokernelError(
            f"The kernel fails its check on the {self._card}, even in its plain forms. {cause} "
            "Run `monokernel doctor` to find out more, or use --device cpu."
        )

    @cached_property
    def _expected(self) -> dict[str, bytes | None]:
        """A row's bits are the same in either kernel, so the one for 16 rows stands for both."""
        full = compile_plan(self.plain, MAX_ROWS)
        with self.refusing():
            return self._results(Build(self.plain, [full, full]), "Running the plain kernel for comparison")

    def _try_primitives(self, plan: Plan) -> None:
        with closing(Gpu(self._index)) as gpu:
            kernels = Kernels(gpu, plan)
            tests = {primitive.name: partial(check_primitive, kernels, primitive) for primitive in PRIMITIVES}
            tests["128-bit words"] = partial(kernels.tear_words, STRESS_SECONDS)
            tests["the grid barrier"] = partial(kernels.soak_barrier, STRESS_SECONDS)
            with faults_as_failures(gpu):
                for name, test in tests.items():
                    passed, detail = test()
                    if not passed:
                        raise CheckFailure(f"The test of {name} failed: {detail}.")

    def _results(self, build: Build, label: str) -> dict[str, bytes | None]:
        capacity = trials.capacity_for(build.plan)
        weights = self._upload(capacity.max_context)
        with closing(Gpu(self._index)) as gpu:
            device = Executor(gpu, build, weights, capacity, (), POLL_LIMIT)
            with closing(device), faults_as_failures(gpu), progress(label):
                return dict(trials.run(device))


@contextmanager
def faults_as_failures(gpu: Gpu) -> Iterator[None]:
    """A call that the driver refuses, as for want of memory, says nothing of the build and stays an error."""
    try:
        yield
        gpu.synchronize()  # A kernel can fault after its last result.
    except MonokernelError as error:
        try:
            gpu.synchronize()
            ruined = False
        except DriverError as fault:  # After a fault every call fails.
            if "CUDA_ERROR_ECC_UNCORRECTABLE" in str(fault):  # No kernel can cause this one.
                raise
            ruined = True
        if isinstance(error, DriverError) and not ruined:
            raise
        raise CheckFailure(str(error).partition(" Run `monokernel doctor`")[0], ruined=ruined) from error
