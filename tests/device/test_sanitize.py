"""The short selection to run under compute-sanitizer."""

import pytest

from tests.device.builds import WIDE_BUILDS, weights_of
from tests.device.scenario import take_every_path, take_every_wide_path


@pytest.mark.parametrize(
    ("model", "form"), [("qwen3", "default"), ("qwen3", "barriers"), ("qwen2", "default")]
)
def test_sanitize_prefill_decode_a_mixed_batch_and_a_burst_that_ends_early(open_device, model, form):
    weights = weights_of(model)
    take_every_path(lambda capacity, ends: open_device(weights, capacity, form, ends), weights)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "form"), WIDE_BUILDS)
def test_sanitize_wide_prefill(open_device, model, form):
    take_every_wide_path(
        lambda capacity, ends, weights: open_device(weights, capacity, form, ends), weights_of(model)
    )
