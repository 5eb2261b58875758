"""The first-use check of wide prefill: it must give the bits of steps, and is timed beside them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError
from monokernel.jit.builds import Build
from monokernel.progress import notice, progress
from monokernel.runtime.backends.cuda import card, first_use, wide_trials
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.cuda.executor import Executor
from monokernel.runtime.backends.cuda.verdicts import Verdict, Verdicts, digest
from monokernel.runtime.backends.cuda.wide import WideBuild
from monokernel.runtime.backends.interface import Wide

#: With which each of its failures begins.
NAME = "Wide prefill"
#: A later build must be faster by this share to take an earlier one's place.
GAIN = 0.03


class WideCheck:
    """Against `steps`, which has passed its own check. `estimate` has the size of a pass."""

    def __init__(self, steps: Build, gpu: Gpu, upload: first_use.Upload, estimate: Wide) -> None:
        self._steps, self._gpu, self._upload, self._estimate = steps, gpu, upload, estimate
        self._verdicts = Verdicts(card.identity(gpu))
        self._expected: NDArray[np.float32] | None = None

    def choose(self, builds: Sequence[WideBuild], *, required: bool) -> tuple[WideBuild | None, Wide | None]:
        """The fastest build that passes, with its costs. If the first fails, no other is tried."""
        best: tuple[WideBuild, Wide] | None = None
        for build in builds:
            verdict = self._verdicts.load(key := self._key(build)) or self._check(
                build, key, quietly=required or bool(best)
            )
            if not verdict.failure:
                seconds = wide_trials.Seconds(*verdict.seconds)
                costs = wide_trials.costs(self._steps.plan, seconds, self._estimate.tokens)
                if not best or _full_layer(costs) < (1 - GAIN) * _full_layer(best[1]):
                    best = build, costs
                if not self._proves():
                    break
            elif not best:
                if required:
                    raise MonokernelError(
                        f"{self._cause(verdict, key)} Or use --prefill auto, which will take steps."
                    )
                break
        return best or (None, None)

    def _key(self, build: WideBuild) -> str:
        cubins = (binary.cubin for binary in (*self._steps.binaries, build.binary))
        return digest(json.dumps([*wide_trials.CUTS, self._estimate.tokens]).encode(), *cubins)

    def _proves(self) -> bool:
        """Not if the model's own numbers are not finite. Then nothing is stored, and the first build runs."""
        return self._expected is None or bool(np.isfinite(self._expected).all())

    def _cause(self, verdict: Verdict, key: str) -> str:
        return f"{verdict.failure} Delete {self._verdicts.path(key)} to check it again."

    def _check(self, build: WideBuild, key: str, *, quietly: bool) -> Verdict:
        name = NAME + " with wgmma" * build.wgmma
        try:
            verdict = Verdict(seconds=tuple(self._run(build, f"Checking {name.lower()} on this card")))
        except first_use.CheckFailure as failure:
            verdict = Verdict(f"{name} failed its check on the {self._gpu.name}. {failure}")
            if not quietly:
                notice(f"Prompts go in steps, which is slower. {self._cause(verdict, key)}")
            if failure.ruined:
                raise first_use.ruin(
                    f"{name} faulted in its", failure, self._verdicts.store(key, verdict), "do without it"
                ) from failure
        if self._proves():
            self._verdicts.store(key, verdict)
        return verdict

    def _run(self, build: WideBuild, label: str) -> wide_trials.Seconds:
        capacity = wide_trials.capacity_for(self._steps.plan, self._estimate)
        weights = self._upload(capacity.max_context)
        with closing(Gpu(self._gpu.index)) as gpu:
            device = Executor(gpu, self._steps, weights, capacity, (), first_use.POLL_LIMIT, build)
            with closing(device), first_use.faults_as_failures(gpu), progress(label):
                if self._expected is None:
                    self._expected = wide_trials.stepwise_logits(device)
                if self._proves() and (found := wide_trials.difference(device, self._expected)):
                    raise first_use.CheckFailure(found)
                return wide_trials.time_both(device)


def _full_layer(costs: Wide) -> float:
    return costs.layer_seconds + costs.tokens * costs.token_seconds
