"""Wide prefill against steps, on a tiny model. The first-use check does the same for the model in use."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from monokernel.jit.plan import Plan
from monokernel.loader.models.weights import Weights
from monokernel.loader.synthetic.shapes import Shape
from monokernel.loader.synthetic.weights import random_weights
from monokernel.runtime.backends.cuda import wide_trials
from monokernel.runtime.backends.cuda.device import CudaDevice
from monokernel.runtime.doctor.kernels import Verdict


def tiny_weights() -> Weights:
    return random_weights(Shape().config(), "Q4_0", tied=False)


def check_wide(plan: Plan, index: int, wgmma: bool) -> Verdict:
    """`plan` has the card's tuning."""
    capacity, tuning = (
        replace(wide_trials.capacity_for(plan), prefill="wide"),
        replace(plan.tuning, wgmma=wgmma),
    )
    with closing(CudaDevice(tiny_weights(), capacity, index=index, tuning=tuning)) as device:
        if difference := wide_trials.difference(device, wide_trials.stepwise_logits(device)):
            return False, difference
    return True, f"the bits of steps, with {', and with '.join(wide_trials.CUTS)}"
