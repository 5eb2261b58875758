"""Every path of the kernel in a few launches, for compute-sanitizer and the emulator's race check."""

from dataclasses import replace

import pytest

from monokernel.runtime.device import Row, Sampling
from monokernel.runtime.sampling import sample
from tests.device.builds import weights_of
from tests.device.drive import assert_close, reference, room, rows_of, run, some_tokens

SAMPLINGS = [
    Sampling(),
    Sampling(2.0, seed=1),
    Sampling(2.0, top_k=20, top_p=0.8, seed=2),
    Sampling(9.0, top_k=300, top_p=0.8, seed=3),
    Sampling(3.0, top_p=0.6, min_p=0.01, seed=4),
]


@pytest.mark.parametrize(
    ("model", "form"), [("qwen3", "default"), ("qwen3", "barriers-registers"), ("qwen2", "default")]
)
def test_sanitize_prefill_decode_a_mixed_batch_and_a_burst_that_ends_early(open_device, model, form):
    weights, capacity = weights_of(model), room(6, 64)
    device, oracle = open_device(weights, capacity, form), reference(weights, capacity)
    tokens = some_tokens(34)
    for rows in rows_of(tokens[:16]), rows_of(tokens[16:29], start=16):
        assert run(device, rows) == run(oracle, rows)
    for rows in rows_of(tokens[29:33], start=29), rows_of(tokens[33:], start=33):
        assert_close(device.logits(rows), oracle.logits(rows))

    rows = [Row(slot, 0 if slot else 34, 5, sampling) for slot, sampling in enumerate(SAMPLINGS)]
    first, second = run(device, [*rows_of(tokens[:6], slot=5), *rows], 2)
    oracle.logits(rows)
    rows = [replace(row, position=row.position + 1, token=t) for row, t in zip(rows, first, strict=True)]
    logits = device.logits(rows)
    assert_close(logits, oracle.logits(rows))
    assert second == [sample(x, row.sampling, row.position) for x, row in zip(logits, rows, strict=True)]

    rows = [Row(0, 0, 5, SAMPLINGS[1])]
    whole = run(device, rows, 3)
    assert run(open_device(weights, capacity, form, end_tokens=whole[2]), rows, 40) == whole
