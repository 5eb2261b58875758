"""Attention over several splits, over shared pages and over q8 KV."""

from dataclasses import replace

import numpy as np
import pytest

from monokernel.jit.plan import make_plan
from monokernel.limits import PAGE_SIZE
from monokernel.runtime.backends.interface import Capacity, Row, Sampling
from monokernel.runtime.backends.reference.device import ReferenceDevice
from tests.device.builds import UNEVEN_CUTS, poisoned, sharpened, weights_of
from tests.device.drive import (
    RAGGED,
    assert_close,
    assert_same_bits,
    logits_of,
    map_all,
    prefill,
    reference,
    room,
    rows_of,
    run,
    some_tokens,
    steps_of,
    worst_error,
)

slow = pytest.mark.slow


def q8(capacity):
    return replace(capacity, kv_type="q8")


@pytest.mark.parametrize(
    ("context", "start"), [(290, 110), pytest.param(4200, 4070, marks=slow, id="more-than-a-merge-holds")]
)
def test_logits_match_across_splits(open_device, qwen3, context, start):
    weights, tokens = sharpened(qwen3), some_tokens(context)
    devices = open_device(weights, room(1, context)), reference(weights, room(1, context))
    for device in devices:
        prefill(device, tokens[:start])
    assert_close(*(logits_of(device, tokens[start:], (1, 16, 7, 16), start=start) for device in devices))


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("qwen3", "default"),
        pytest.param("qwen2", "default", marks=slow),
        *(pytest.param("qwen3", cut, marks=slow) for cut in UNEVEN_CUTS),
    ],
)
def test_a_row_alone_has_the_bits_that_it_has_in_a_prompt_at_any_number_of_splits(open_device, model, form):
    """Alone, and with few splits, it may be merged by the output projection."""
    device = open_device(weights_of(model), room(1, 1056), form)
    few = max(512, 4 * device.plan.tuning.split)
    tokens = some_tokens(few + 18)
    expected = logits_of(device, tokens)
    for position in (0, 127, 128, 255, 300, 384, few - 1, few, few + 17):
        assert_same_bits(device.score([Row(0, position, tokens[position])]), expected[[position]])


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("qwen3", "default"),
        *(pytest.param(*x, marks=slow) for x in [("qwen3", "lent"), ("qwen2", "barriers")]),
    ],
)
def test_a_block_may_have_more_items_than_one_list_holds(open_device, gpu, model, form):
    """The first row's context alone fills a list, in which a second batch of rows then has no item."""
    weights, rng = weights_of(model), np.random.default_rng(0)
    splits = 30 * -(-gpu.sms // weights.config.n_kv_heads)
    lengths = [4 * splits, *[1] * 14, 2 * splits]
    capacity = Capacity(16, (max(lengths) + 1) * PAGE_SIZE, 32)
    devices = open_device(weights, capacity, form), reference(weights, capacity)
    contexts = [rng.integers(2, size=length).tolist() for length in lengths]
    for device in devices:
        device.map_pages(0, 0, [0, 1])
        prefill(device, some_tokens(2 * PAGE_SIZE))
        for slot, pages in enumerate(contexts):
            device.map_pages(slot, 0, [*pages, 2 + slot])
    rows = [Row(slot, length * PAGE_SIZE, 5) for slot, length in enumerate(lengths)]
    ours, expected = (device.score(rows) for device in devices)
    assert_close(ours, expected)
    assert_same_bits(devices[0].score(rows[-1:]), ours[-1:])


def grow_family(device):
    """Slots 0 to 6 share a first split, and 1, 3 and 4 a second and a page more. Returns their tokens."""
    split = device.plan.tuning.split
    trunk, branch = some_tokens(split), some_tokens(split + PAGE_SIZE, seed=1)
    sequences, own = [], len(trunk + branch) // PAGE_SIZE
    for slot in range(8):
        pages, tokens = [*range(own)], trunk + branch
        kept = 0 if slot == 7 else own if slot in (1, 3, 4) else split // PAGE_SIZE
        device.map_pages(slot, 0, [*pages[:kept], own + slot])
        cached = 0 if slot in (0, 7) else split if slot == 1 else kept * PAGE_SIZE
        sequences.append(tokens[: kept * PAGE_SIZE] + some_tokens(slot % 3, seed=slot))
        for step in steps_of(rows_of(sequences[-1][cached:], slot, cached), [16]):
            run(device, step)
    return sequences


@pytest.mark.parametrize(
    ("model", "kv_type", "form"),
    [
        ("qwen3", "f16", "default"),
        ("qwen3", "q8", "default"),
        ("qwen2", "f16", "default"),
        *(pytest.param("qwen3", "f16", cut, marks=slow) for cut in UNEVEN_CUTS),
        pytest.param("llama", "f16", "default", marks=slow),
    ],
)
def test_rows_that_share_pages_have_the_bits_that_they_have_alone(open_device, model, kv_type, form):
    device = open_device(weights_of(model), replace(room(8, 576), kv_type=kv_type), form)
    lengths = [len(tokens) for tokens in grow_family(device)]
    sizes = {4: 1, 0: 5, 7: 2, 3: 1, 6: 1, 1: 4, 2: 1, 5: 1}
    runs = [rows_of(some_tokens(size, seed=slot), slot, lengths[slot]) for slot, size in sizes.items()]
    alone = np.concatenate([device.score(rows) for rows in runs])
    rows = [row for rows in runs for row in rows]
    assert_same_bits(device.score(rows), alone)
    assert_same_bits(device.score(rows[:8]), alone[:8])


def test_sharing_holds_through_a_burst_after_its_prompt_rows_have_left(open_device, qwen3):
    device = open_device(sharpened(qwen3), room(8, 320))
    lengths = [len(tokens) for tokens in grow_family(device)]
    rows = [Row(slot, lengths[slot], 5, Sampling(1.0, seed=slot)) for slot in (3, 0, 4)]
    alone = [[token for (token,) in run(device, [row], 3)] for row in rows]
    together = run(device, [*rows_of([7, 8], 1, lengths[1]), *rows], 3)
    assert np.transpose(together).tolist() == alone


@pytest.mark.parametrize(
    "model", ["qwen3", pytest.param("qwen2", marks=slow), pytest.param("llama", marks=slow)]
)
@pytest.mark.more_builds
def test_q8_logits_match_those_of_a_reference_that_rounds_its_kv_alike(open_device, model):
    weights, tokens, capacity = weights_of(model), some_tokens(150), q8(room(1, 160))
    ours = logits_of(open_device(weights, capacity), tokens, RAGGED)
    assert_close(ours, logits_of(map_all(ReferenceDevice(weights, capacity)), tokens))
    assert worst_error(ours, logits_of(reference(weights, room(1, 160)), tokens)) > 1e-3


@pytest.mark.more_builds
def test_q8_bits_depend_neither_on_the_cut_of_a_prompt_nor_on_what_a_page_held(open_device, qwen3):
    device, tokens = open_device(poisoned(qwen3, 0), q8(room(1, 64))), some_tokens(41)
    expected = logits_of(device, tokens)
    assert np.isnan(logits_of(device, [0] * 64)).all()
    assert_same_bits(logits_of(device, tokens, RAGGED), expected)


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_q8_takes_at_most_0_55_of_the_bytes(model):
    small, full = (make_plan(weights_of(model), 90, kv_type=kind).kv_page_bytes for kind in ("q8", "f16"))
    assert small <= 0.55 * full
