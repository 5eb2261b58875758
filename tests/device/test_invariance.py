"""A row's bits depend on its own context and on nothing else."""

import numpy as np
import pytest

from monokernel.runtime.backends.interface import Row, Sampling, Span
from tests.device.builds import EXACT_FORMS, QUICK_BUILDS, poisoned, weights_of, with_huge_inputs
from tests.device.drive import (
    RAGGED,
    assert_close,
    assert_same_bits,
    logits_of,
    map_all,
    prefill,
    reference_logits,
    room,
    rows_of,
    run,
    run_pass,
    some_tokens,
    wide_room,
)

SAMPLINGS = [Sampling(), Sampling(1.0, seed=1), Sampling(1.2, top_k=40, top_p=0.9, seed=2)]


@pytest.mark.parametrize(
    ("model", "sizes"),
    [("qwen3", (1,)), ("qwen3", (8,)), ("qwen3", RAGGED), ("qwen2", RAGGED), ("llama", (7,))],
)
def test_the_cut_of_a_prefill_and_the_build_change_no_bit(open_device, model, sizes):
    device, tokens = open_device(weights_of(model), room(2, 64)), some_tokens(41)
    assert_same_bits(logits_of(device, tokens, sizes, slot=1), logits_of(device, tokens))


@pytest.mark.parametrize("rows", [3, 8, 9, 16])
def test_a_row_in_a_batch_is_the_row_alone(open_device, qwen3, rows):
    device, lengths = open_device(qwen3, room(rows, 64)), [33, 0, 16] + [2] * 13
    for slot in range(rows):
        prefill(device, some_tokens(lengths[slot], seed=slot), slot)
    batch = [Row(slot, lengths[slot], 10 + slot) for slot in reversed(range(rows))]
    assert_same_bits(device.score(batch), np.concatenate([device.score([row]) for row in batch]))


def test_slots_and_pages_change_no_bit(open_device, qwen3):
    tokens = some_tokens(40)
    expected = logits_of(open_device(qwen3), tokens)
    assert_same_bits(logits_of(map_all(open_device(qwen3, room(5, 200)), seed=1), tokens, slot=4), expected)


def test_slots_may_share_the_pages_of_a_prefix(open_device, qwen3):
    device, tokens = open_device(qwen3, room(2, 64)), some_tokens(40)
    device.map_pages(0, 0, [3, 1])
    expected = logits_of(device, tokens)[32:]
    device.map_pages(1, 0, [3])
    device.map_pages(1, 1, [0])
    assert_same_bits(logits_of(device, tokens[32:], slot=1, start=32), expected)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=() if ("qwen3", form) in QUICK_BUILDS else pytest.mark.slow)
        for form in EXACT_FORMS
    ],
)
def test_the_hand_over_and_the_feed_change_no_bit(open_device, qwen3, form):
    ours, default = open_device(qwen3, room(3), form), open_device(qwen3, room(3))
    tokens = some_tokens(33)
    assert_same_bits(logits_of(ours, tokens, RAGGED), logits_of(default, tokens))
    rows = [Row(slot, 0 if slot else 33, 5, sampling) for slot, sampling in enumerate(SAMPLINGS)]
    assert run(ours, rows, 6) == run(default, rows, 6)


@pytest.mark.parametrize("model", ["lone"])
@pytest.mark.parametrize(
    "form", ["default", *(pytest.param(form, marks=pytest.mark.slow) for form in EXACT_FORMS)]
)
def test_sums_that_stay_in_registers_are_right_and_have_wide_prefill_s_bits(open_device, model, form):
    """The second round's inputs are huge."""
    weights, tokens = with_huge_inputs(model), some_tokens(33)
    device = open_device(weights, wide_room(2), form)
    ours = logits_of(device, tokens, RAGGED)
    assert_close(ours, reference_logits(device, weights, tokens))
    assert_same_bits(ours, run_pass(map_all(device), [Span(1, 0, tokens)]))


@pytest.mark.parametrize("model", ["qwen3", "qwen2"])
def test_the_length_of_a_burst_changes_no_token_and_no_bit(open_device, model):
    device, prompt = open_device(weights_of(model), room(2)), some_tokens(28)
    outcomes = []
    for slot, bursts in enumerate([[8], [1, 4, 3]]):
        prefill(device, prompt[:-1], slot)
        tokens = list(prompt)
        for steps in bursts:
            row = Row(slot, len(tokens) - 1, tokens[-1], SAMPLINGS[2])
            tokens += [token for (token,) in run(device, [row], steps)]
        outcomes.append((tokens, device.score([Row(slot, 35, tokens[35])])))
    assert outcomes[0][0] == outcomes[1][0]
    assert_same_bits(outcomes[0][1], outcomes[1][1])
    assert_same_bits(outcomes[0][1], logits_of(device, tokens)[-1:])


def test_a_burst_in_a_batch_draws_the_tokens_that_it_draws_alone(open_device, qwen3):
    device = open_device(qwen3, room(4, 32))
    runs = [
        rows_of(some_tokens(slot + 1, slot), slot, 0, sampling) for slot, sampling in enumerate(SAMPLINGS)
    ]
    alone = [[token for (token,) in run(device, rows, 4)] for rows in runs]
    together = run(device, [*runs[0], *rows_of(some_tokens(7), 3), *runs[1], *runs[2]], 4)
    assert np.transpose(together).tolist() == alone


def test_nan_left_in_a_page_is_never_seen(open_device, qwen3):
    device, tokens = open_device(poisoned(qwen3, 0), room(1, 64)), some_tokens(41)
    expected = logits_of(device, tokens)
    assert np.isnan(logits_of(device, [0] * 64)).all()
    assert_same_bits(logits_of(device, tokens, RAGGED), expected)


@pytest.mark.parametrize("form", ["default", "barriers"])
def test_the_barrier_counter_may_wrap(open_device, qwen3, gpu, form):
    device, rows = open_device(qwen3, form=form), [Row(0, 0, 5, SAMPLINGS[2])]
    expected = run(device, rows, 3)
    for start in (2**32 - 2 * gpu.sms - 1, 2**31 - 2 * gpu.sms - 1):
        device.reset_counters(start)
        assert run(device, rows, 3) == expected
        assert (
            2 * gpu.sms < (int(device.read_workspace("barrier", (1,), np.uint32)[0]) - start) % 2**32 < 2**20
        )
