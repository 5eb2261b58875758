"""Wide prefill gives the very bits of steps, whatever the cut, the packing and the state of the cache."""

from dataclasses import replace

import numpy as np
import pytest

from monokernel import Engine, SamplingParams
from monokernel.loader.synthetic.shapes import SHAPES
from monokernel.loader.synthetic.weights import random_weights
from monokernel.runtime.backends.cuda.cuts import Forced
from monokernel.runtime.backends.interface import Row, Sampling, Slice, Span
from monokernel.runtime.doctor import model as doctor_model
from tests.device.builds import (
    UNEVEN_CUTS,
    edited,
    poisoned,
    sharpened,
    weights_of,
    with_huge_inputs,
    with_residual_of,
    with_rope,
)
from tests.device.drive import (
    assert_close,
    assert_same_bits,
    logits_of,
    reference,
    room,
    run,
    run_pass,
    some_tokens,
    wide_room,
)
from tests.device.passes import assert_wide_is_stepwise, huge_inputs

slow = pytest.mark.slow
both_products = pytest.mark.parametrize("form", ["default", pytest.param("wgmma", marks=slow)])


@both_products
def test_a_pass_has_the_bits_of_steps_with_every_cut(open_device, qwen3, form):
    assert_wide_is_stepwise(open_device, sharpened(qwen3), form, 270)


@both_products
@pytest.mark.parametrize("size", [1e5, 3e3])
def test_huge_packets_keep_their_bits(open_device, qwen3, form, size):
    assert huge_inputs(assert_wide_is_stepwise(open_device, with_residual_of(qwen3, size), form, 30))


@slow
@both_products
def test_odd_widths_biases_and_every_option_keep_their_bits(open_device, form):
    assert_wide_is_stepwise(open_device, weights_of("qwen2"), form)
    assert 3 in huge_inputs(assert_wide_is_stepwise(open_device, with_huge_inputs(), form, 30))


@slow
@both_products
def test_every_type_keeps_its_bits_over_several_units(open_device, form):
    """Gates and up projections differ in type, and some inputs of the centred types are huge."""
    config = replace(doctor_model.SHAPE, hidden=512, n_heads=8).config()
    weights = random_weights(config, doctor_model.TYPES, tied=False)
    assert_wide_is_stepwise(open_device, weights, form, 70)
    first, second = weights.layers
    lifted = edited(first, ffn_norm=first.vectors["ffn_norm"] * np.where(np.arange(512) == 300, 1e4, 1))
    device = assert_wide_is_stepwise(open_device, replace(weights, layers=(lifted, second)), form, 20)
    assert 3 in huge_inputs(device)  # That of a down projection in Q5_K.


@slow
@pytest.mark.parametrize("model", ["qwen3", "qwen2"])
def test_q8_kv_keeps_its_bits(open_device, model):
    assert_wide_is_stepwise(open_device, weights_of(model), kv_type="q8")


@slow
@pytest.mark.parametrize(
    ("model", "form"), [("qwen3", "turing"), *zip(("qwen3", "qwen2"), UNEVEN_CUTS, strict=True)]
)
def test_other_orders_of_sums_keep_their_bits(open_device, model, form):
    assert_wide_is_stepwise(open_device, weights_of(model), form, 270)


@slow
def test_a_rotation_of_an_odd_number_of_pairs_keeps_its_bits(open_device, qwen3):
    config = with_rope(qwen3.config, frequencies=qwen3.config.rope_frequencies[:21])
    assert_wide_is_stepwise(open_device, replace(qwen3, config=config), length=30)


@slow
@both_products
def test_layers_of_qwen3_1_7b_at_full_width_keep_their_bits(open_device, form):
    config = replace(SHAPES["qwen3-1.7b"], n_layers=2, vocab=4001).config()
    weights = random_weights(config, {"*": "Q4_K", "blk.0.attn_v": "Q6_K", "blk.0.ffn_down": "Q6_K"})
    assert_wide_is_stepwise(open_device, weights, form, 35)


def test_a_full_pass_matches_the_reference(open_device, qwen3):
    tokens, weights = some_tokens(1024), sharpened(qwen3)
    ours = run_pass(open_device(weights, wide_room(1, 1024)), [Span(0, 0, tokens)])
    assert_close(ours, logits_of(reference(weights, room(1, 1024)), tokens, [256]))


def test_steps_and_later_passes_go_on_from_a_pass_that_stopped_at_its_keys(open_device, qwen3):
    device, tokens = open_device(qwen3, wide_room(2, 160)), some_tokens(150)
    expected = logits_of(device, tokens)
    run_pass(device, [Span(1, 0, tokens[:77])], scored=False)
    assert_same_bits(logits_of(device, tokens[77:80], slot=1, start=77), expected[77:80])
    assert_same_bits(run_pass(device, [Span(1, 80, tokens[80:])]), expected[80:])
    assert_same_bits(device.score_wide(60, 7), expected[140:147])


def test_pages_full_of_nan_and_a_neighbour_s_nan_change_no_bit(open_device, qwen3):
    device, tokens = open_device(poisoned(qwen3, 0), wide_room(3, 160)), some_tokens(37)
    expected = logits_of(device, tokens)
    run_pass(device, [Span(1, 0, [0] * 160)], scored=False)
    for cut in None, Forced(64, parts=2):
        ours = run_pass(device, [Span(2, 0, [0] * 5), Span(1, 0, tokens)], cut)
        assert np.isnan(ours[:5]).all()
        assert_same_bits(ours[5:], expected)


def test_a_dropped_span_s_pages_are_free_for_steps_between_the_slices(open_device, qwen3):
    device, tokens, how = open_device(qwen3, wide_room(3)), some_tokens(40), Sampling(2.0, seed=1)
    expected, reply = logits_of(device, tokens), run(device, [Row(0, 0, 9, how)], 5)
    after = device.score([Row(0, 5, 9)])
    spans = [Span(1, 0, some_tokens(30, seed=1)), Span(2, 0, tokens)]
    device.prefill_wide(Slice(spans, range(1), scored=True)).close()
    assert run(device, [Row(1, 0, 9, how)], 5) == reply
    device.prefill_wide(Slice(spans, range(1, 2), frozenset({0}), scored=True)).close()
    assert_same_bits(device.score([Row(1, 5, 9)]), after)
    assert_same_bits(device.score_wide(30, 40), expected)


@pytest.mark.parametrize(
    ("spans", "layers", "cause"),
    [
        ([Span(0, 90, [1] * 7)], range(2), "outside slot 0's pages"),
        ([Span(2, 0, [1])], range(2), "outside slot 2's pages"),
        ([Span(0, 0, [1001])], range(2), "outside the vocabulary"),
        ([Span(0, 0, [1] * 1025)], range(2), "up to 1024 tokens"),
        ([Span(0, 0, [1]), Span(0, 1, [1])], range(2), "two spans of one slot"),
        ([Span(0, 0, [1])], range(3), "no layers"),
        ([Span(0, 0, [1])], range(1, 2), "do not continue"),
    ],
)
def test_a_slice_that_the_kernel_would_misread_is_refused(open_device, qwen3, spans, layers, cause):
    device = open_device(qwen3, wide_room(2))
    with pytest.raises(ValueError, match=cause):
        device.prefill_wide(Slice(spans, layers))
    with pytest.raises(ValueError, match="no logits"):
        device.score_wide(0, 1)


def test_an_engine_gives_the_same_results_with_each_choice_of_prefill(tiny_model):
    prompts = [some_tokens(length, seed=length) for length in (150, 3, 40)]
    params = SamplingParams(temperature=1.5, seed=1, max_tokens=4, ignore_eos=True, logprobs=2)
    results, passes = {}, {}
    for choice in "steps", "wide", "auto":
        with Engine(tiny_model, device="cuda", max_context=256, prefill=choice) as engine:
            replies = [reply.result() for reply in [engine.generate(prompt, params) for prompt in prompts]]
            cached = engine.generate(prompts[0], params).result()
            assert cached.cached_tokens == 149 and cached.logprobs == replies[0].logprobs
            scores = engine.logits(prompts[2]).tobytes(), engine.log_probs(prompts[0], 100).tobytes()
            results[choice] = [(reply.token_ids, reply.logprobs) for reply in replies], scores
            passes[choice] = engine._device.wide and engine._device.wide._last
    assert results["wide"] == results["steps"] == results["auto"]
    assert passes["steps"] is None and passes["wide"].scored
