"""Compares wide passes with steps."""

import numpy as np

from monokernel.jit.wide import control_struct
from monokernel.runtime.backends.interface import Span
from tests.device.builds import WIDE_CUTS
from tests.device.drive import assert_same_bits, logits_of, prefill, run_pass, some_tokens, wide_room


def assert_wide_is_stepwise(open_device, weights, form="default", length=141, kv_type="f16"):
    """Each cut has two prompts in its pass: one continues steps, and one begins inside a tile of rows."""
    device = open_device(weights, wide_room(1 + 2 * len(WIDE_CUTS), length, kv_type=kv_type), form)
    tokens, short = some_tokens(length), length // 7
    expected = logits_of(device, tokens)
    for index, cut in enumerate(WIDE_CUTS):
        prefill(device, tokens[:3], slot := 1 + 2 * index)
        spans = [Span(slot, 3, tokens[3:]), Span(slot + 1, 0, tokens[:short])]
        ours = run_pass(device, spans, cut, slices=index + 1)
        assert_same_bits(ours, np.concatenate([expected[3:], expected[:short]]))
    return device


def huge_inputs(device):
    """The projections, numbered through the layers, that have had a huge packet."""
    control = device.gpu.read(int(device.wide._arguments["control"]), (), control_struct(device.plan).dtype)
    return np.flatnonzero(control["huge"]).tolist()
