"""Guides in the kernel: masks, forced rows and stalls."""

import json
import math
import re
from dataclasses import replace

import pytest

from monokernel import Engine, SamplingParams
from monokernel.jit.structs import Ruling
from monokernel.runtime.backends.interface import NON_FINITE, STALLED, Guide, Row, Sampling
from tests.device.builds import poisoned
from tests.device.drive import assert_reports, detailed, room, rows_of, run, some_tokens
from tests.device.guides import Follower, assert_follows_its_logits, follow, mask_of
from tests.device.scenario import SAMPLINGS

VOCAB = 1001
GUIDED = Sampling(guided=True)
PENALTIES = {"repeat_penalty": 1.5, "frequency_penalty": 2.0, "reply_start": 1}


def followers(samplings, length=16):
    def runs(slot):
        return {3 + slot % 3: some_tokens(1 + slot % 4, slot), 11: some_tokens(4)}

    return [
        Follower(slot, [7 + slot], replace(how, max_length=length), VOCAB, runs(slot) if how.guided else {})
        for slot, how in enumerate(samplings)
    ]


def test_every_kind_of_sampling_keeps_to_its_mask_beside_free_rows(open_device, qwen3):
    guided = [replace(how, guided=True) for how in SAMPLINGS[:4]]
    samplings = [*guided[:3], SAMPLINGS[2], replace(guided[3], **PENALTIES)]
    device = open_device(qwen3, room(5, 32))
    for each in follow(device, followers(samplings)):
        assert_follows_its_logits(device, each)


@pytest.mark.more_builds
def test_guided_rows_share_a_full_step_with_drafts(open_device, qwen3):
    babble = Sampling(3.0, logit_bias=((11, 60.0), (12, 58.0)), lookup=True)
    device = open_device(qwen3, room(9, 32))
    samplings = [babble, *(replace(how, guided=True, lookup=True) for how in SAMPLINGS), babble]
    drafting, *guided, _ = everyone = follow(device, followers(samplings))
    assert max(drafting.rows) > 1 and max(guided[0].rows) > 1
    for each in everyone:
        assert_follows_its_logits(device, each)


@pytest.mark.parametrize(("burst", "extension"), [(64, 0), (3, 3)])
def test_forced_tokens_go_through_as_rows_of_one_step(open_device, qwen3, burst, extension):
    device = open_device(qwen3, room(1, 32))
    how = replace(SAMPLINGS[2], guided=True, max_length=24, **PENALTIES)
    (each,) = follow(device, [Follower(0, [7], how, VOCAB, {3: some_tokens(19)})], burst, extension)
    assert_follows_its_logits(device, each)
    assert max(each.rows) == 8 and len(each.rows) <= 8


def test_forced_rows_stay_within_the_mapped_pages(open_device, qwen3):
    device = open_device(qwen3, room(1, 64))
    device.map_pages(0, 0, [0])
    device.guide(0, Guide(40, forced := some_tokens(10)))
    assert [detail.tokens for (detail,) in detailed(device, [Row(0, 29, 5, GUIDED)], 9)] == [forced[:3]]


def test_a_mask_overrides_an_infinite_bias_and_leaves_logprobs_alone(open_device, qwen3):
    device, biases = open_device(qwen3), ((3, math.inf), (VOCAB - 1, -math.inf))
    device.guide(0, Guide(2, (), mask_of([VOCAB - 1], VOCAB)))
    for how in SAMPLINGS[:5]:
        rows = rows_of([5, 6], sampling=replace(how, guided=True, logit_bias=biases, logprobs=2))
        ((detail,),) = detailed(device, rows)
        assert detail.tokens == [VOCAB - 1]
    assert_reports(detail.logprobs[0], device.score(rows)[-1], VOCAB - 1, 2)


def test_a_late_mask_stalls_its_row_alone_and_soon_ends_the_burst(open_device, qwen3):
    device, free = open_device(qwen3, room(2, 32)), Row(1, 0, 9, SAMPLINGS[1])
    alone = [token for (token,) in run(device, [free], 3)]
    device.guide(0, Guide(1, (), mask_of([4], VOCAB)))
    assert run(device, [Row(0, 0, 5, GUIDED), free], 9) == [[4, alone[0]], *([STALLED, t] for t in alone[1:])]
    device.guide(0, Guide(2))
    assert run(device, [Row(0, 1, 4, GUIDED)], 64) == [[STALLED]]
    assert STALLED == Ruling.STALLED


def test_a_stalled_row_runs_its_last_position_again(open_device, qwen3):
    device = open_device(qwen3, room(2, 32))
    device.guide(0, Guide(3, [6, 7]))
    rows = [Row(0, 0, 5, replace(GUIDED, logprobs=3)), Row(1, 0, 9, Sampling())]
    (first, _), (second, _) = detailed(device, rows, 9)
    assert (first.tokens, second.tokens) == ([6, 7, STALLED], [STALLED])
    assert first.logprobs[-1] == second.logprobs[0]


@pytest.mark.parametrize("guide", [Guide(1, (), mask_of([4], VOCAB)), Guide(2, [4]), Guide(1)])
def test_no_guide_hides_logits_that_are_not_finite(open_device, qwen3, guide):
    device = open_device(poisoned(qwen3, 0))
    device.guide(0, guide)
    assert run(device, [Row(0, 0, 0, GUIDED)], 4) == [[NON_FINITE]]


def test_a_guide_that_could_send_the_kernel_astray_is_refused(open_device, qwen3):
    device = open_device(qwen3)
    with pytest.raises(ValueError, match="does not lead up"):
        device.decode([Row(0, 0, 5, GUIDED)])
    for slot, guide in (1, Guide(1)), (0, Guide(2, [VOCAB])), (0, Guide(40, [1] * 33)):
        with pytest.raises(ValueError, match="cannot be forced"):
            device.guide(slot, guide)
    device.guide(0, Guide(4, [1]))
    with pytest.raises(ValueError, match="does not lead up"):
        device.decode([Row(0, 0, 5, GUIDED)])


@pytest.mark.more_builds
def test_an_engine_gives_the_same_valid_replies_alone_and_together(tiny_model):
    fields = {"temperature": {"enum": ["very warm", "rather cold"]}, "windy": {"type": "boolean"}}
    schema = {"properties": fields, "required": [*fields], "type": "object", "additionalProperties": False}
    asked = [
        SamplingParams(json_schema=schema, seed=1, temperature=5),
        SamplingParams(
            regex=r"[0-9]{4}-[a-f]{40,41} is the code, and this long tail is forced all the way!?", seed=2
        ),
        SamplingParams(max_tokens=20, seed=3),
        SamplingParams(regex=r"[a-c]{1,9}", min_tokens=5, seed=4, logprobs=1),
    ]
    with Engine(tiny_model, device="cuda", max_context=256) as engine:
        together = [each.result() for each in [engine.generate("Hi", params) for params in asked]]
        alone = [engine.generate("Hi", params).result() for params in asked]
    assert [(r.token_ids, r.logprobs) for r in together] == [(r.token_ids, r.logprobs) for r in alone]
    assert json.loads(alone[0].text).keys() == fields.keys() and alone[0].steps < len(alone[0].token_ids) / 2
    assert re.fullmatch(asked[1].regex, alone[1].text) and len(alone[3].token_ids) >= 5
