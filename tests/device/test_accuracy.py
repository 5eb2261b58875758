"""The kernel's logits against a float32 pass over the same weights."""

from dataclasses import replace

import numpy as np
import pytest

from monokernel.jit.formats import UNIT_BYTES
from monokernel.loader.synthetic.shapes import SHAPES, Shape
from monokernel.loader.synthetic.weights import random_weights
from tests.device.builds import (
    QUICK_BUILDS,
    edited,
    scaled,
    weights_of,
    with_huge_inputs,
    with_residual_of,
    with_rope,
)
from tests.device.drive import (
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    logits_of,
    prefill,
    reference,
    room,
    rows_of,
    some_tokens,
)


@pytest.mark.parametrize(
    ("model", "form"),
    [*QUICK_BUILDS, *(pytest.param("qwen3", form, marks=pytest.mark.slow) for form in ("tagged", "turing"))],
)
def test_logits_match_at_every_position_across_pages(open_device, model, form):
    weights = weights_of(model)
    assert_matches_reference(open_device(weights, form=form), weights, some_tokens(72))


@pytest.mark.parametrize("model", ["qwen3", "qwen2", "llama"])
def test_a_step_may_mix_slots_at_different_positions(open_device, model):
    weights, lengths = weights_of(model), [30, 0, 15, 32]
    mixed = [(2, 3), (0, 9), (3, 1), (1, 3)]
    rows = [row for slot, n in mixed for row in rows_of(some_tokens(n, seed=n), slot, lengths[slot])]
    devices = open_device(weights, room(4, 64)), reference(weights, room(4, 64))
    for device in devices:
        for slot, length in enumerate(lengths):
            prefill(device, some_tokens(length, seed=slot), slot)
    assert_close(*(device.score(rows) for device in devices))


@pytest.mark.parametrize("magnitude", [0.7, 1.3])
def test_yarn_magnitude_and_scaled_frequencies_reach_the_kernel(open_device, qwen3, magnitude):
    frequencies = tuple(f / 4 for f in qwen3.config.rope_frequencies)
    config = with_rope(qwen3.config, frequencies=frequencies, magnitude=magnitude)
    weights = replace(qwen3, config=config)
    assert_matches_reference(open_device(weights), weights, some_tokens(22))


def test_queries_and_keys_of_300_give_the_right_logits(open_device, qwen3):
    """Their products overflow f16. A head norm's weight is the RMS of its entry."""
    large = np.where(np.arange(128) % 64 == 63, 300, 1).astype(np.float32)
    weights = replace(
        qwen3, layers=tuple(edited(x, attn_q_norm=large, attn_k_norm=large) for x in qwen3.layers)
    )
    assert_matches_reference(open_device(weights), weights, some_tokens(16), (1, 6, 9))


@pytest.mark.parametrize("size", [1e5, 3e3, 1e-2])
def test_a_residual_of_any_size_gives_the_right_logits(open_device, qwen3, size):
    weights = with_residual_of(qwen3, size)
    assert_matches_reference(open_device(weights), weights, some_tokens(22))


def test_one_channel_of_100_000_leaves_the_others_their_precision(open_device, qwen3):
    """As in real models, the norms' weights mute that channel and lift the rest."""
    data = qwen3.embedding.data.copy()
    data[:, :34] = [*np.float16(1000).tobytes(), 100, *[0] * 31]
    lift = np.where(np.arange(256) == 0, 0.01, 3000).astype(np.float32)
    weights = replace(
        qwen3,
        embedding=replace(qwen3.embedding, data=data),
        layers=tuple(edited(x, attn_norm=lift, ffn_norm=lift) for x in qwen3.layers),
        final_norm=lift,
    )
    assert_matches_reference(open_device(weights), weights, some_tokens(22))


@pytest.mark.more_builds
def test_a_chain_carries_its_sums_between_huge_inputs_and_ordinary_ones(open_device):
    weights = with_huge_inputs()
    device, tokens = open_device(weights), some_tokens(16)
    assert_matches_reference(device, weights, tokens, (16,))
    assert_same_bits(logits_of(device, tokens, (7, 1)), logits_of(device, tokens))


def test_a_matrix_of_zeros_is_an_ordinary_matrix(open_device, qwen3):
    first, second = qwen3.layers
    layers = (
        edited(first, ffn_down=scaled(first.matrices["ffn_down"], 0)),
        edited(second, attn_k=scaled(second.matrices["attn_k"], 0)),
    )
    weights = replace(qwen3, layers=layers)
    assert_matches_reference(open_device(weights), weights, some_tokens(6))


@pytest.mark.slow
@pytest.mark.parametrize(("index", "type"), list(enumerate(UNIT_BYTES)), ids=list(UNIT_BYTES))
def test_each_type_serves_for_every_matrix_and_the_embedding(open_device, index, type):
    """The same builds sweep the groups of 1 to 8, both head sizes and the three architectures."""
    group, head_dim = index % 8 + 1, (64, 128)[(index + index // 8) % 2]
    shape = Shape(
        ("llama", "qwen2", "qwen3")[index % 3],
        hidden=512,
        ffn=768,
        n_heads=256 // head_dim * group,
        n_kv_heads=256 // head_dim,
        head_dim=head_dim,
    )
    weights = random_weights(shape.config(), type, seed=index)
    assert_matches_reference(open_device(weights), weights, some_tokens(41))


@pytest.mark.slow
def test_layers_of_qwen3_1_7b_at_full_width(open_device):
    """Two, since a last odd layer never uses the tagged hand-over."""
    config = replace(SHAPES["qwen3-1.7b"], n_layers=2, vocab=4001).config()
    weights = random_weights(config, {"*": "Q4_K", "blk.0.attn_v": "Q6_K", "blk.0.ffn_down": "Q6_K"})
    assert_matches_reference(open_device(weights), weights, some_tokens(34), (16, 15, 1, 2))
