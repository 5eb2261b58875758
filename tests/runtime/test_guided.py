"""Replies under a grammar or `min_tokens`, from the scheduler up."""

import re

import pytest

from monokernel import Engine, MonokernelError, SamplingParams
from monokernel.limits import MAX_FORCED
from monokernel.runtime.scheduler.runner import Runner
from tests.runtime.fakes import PATHS, ChecksumDevice, Rules, continuation, reply_to, said
from tests.runtime.scripted import ScriptedEngine

PROMPT = [3, 1, 4]


def finished(device, *jobs):
    runner = Runner(device, 64)
    for job in jobs:
        runner.submit(job)
    for job in jobs:
        runner.wait(job)
    return runner


def test_masks_keep_up_with_one_burst_that_a_free_reply_shares():
    device, rules = ChecksumDevice(), Rules()
    finished(device, guided := reply_to(PROMPT, 40, rules=rules), free := reply_to([9], 40))
    assert said(guided) == rules.continuation(PROMPT, 40) and said(free) == continuation([9], 40)
    assert ([steps for _, steps in device.launches], device.stalls) == ([1, 39], 0)


@pytest.mark.parametrize(("forced", "steps"), [(1, 1), (8, 1), (9, 2), (MAX_FORCED, 4)])
def test_a_run_of_forced_tokens_takes_a_step_for_every_eight(forced, steps):
    rules = Rules([range(3, 3 + forced)], length=forced + 6)
    runner = finished(device := ChecksumDevice(), job := reply_to(PROMPT, 99, rules=rules))
    assert said(job) == rules.continuation(PROMPT, 99) and job.finish_reason == "eos"
    assert (job.steps, job.drafted, job.accepted, len(device.launches)) == (5 + steps, 0, 0, 2)
    assert runner.stats().generated_tokens == forced + 7


@pytest.mark.parametrize("path", PATHS)
def test_a_longer_run_is_prefilled_and_penalties_see_it(path):
    rules, device = Rules([range(3, 90)], length=95), ChecksumDevice(**PATHS[path])
    finished(device, job := reply_to(PROMPT, 99, rules=rules, repeat_penalty=1.5))
    assert said(job) == rules.continuation(PROMPT, 99) and job.steps < 12


def test_forced_tokens_at_either_end_take_no_step_and_are_no_prompt_tokens():
    device = ChecksumDevice()
    for _ in range(2):
        job = reply_to(PROMPT, 99, rules=Rules([range(9), range(10, 20)], length=20))
        stats = finished(device, job).stats()
        assert (len(said(job)), job.steps, stats.prompt_tokens, stats.generated_tokens) == (20, 0, 3, 21)


def test_a_device_that_outruns_the_host_stalls_and_changes_no_token():
    device, rules = ChecksumDevice(runs_ahead=True), Rules([range(4, 9)])
    finished(device, guided := reply_to(PROMPT, 20, rules=rules), free := reply_to([9], 60))
    assert said(guided) == rules.continuation(PROMPT, 20) and said(free) == continuation([9], 60)
    assert device.stalls


def test_a_token_outside_the_mask_fails_its_reply_alone():
    device = ChecksumDevice()
    device.pick_among = lambda sequence, allowed: 1
    finished(device, guided := reply_to(PROMPT, 9, rules=Rules()), free := reply_to([9], 9))
    assert "cannot be enforced after 0 tokens" in str(guided.error) and said(free) == continuation([9], 9)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("drafts", [False, True])
def test_min_tokens_bans_the_end_just_until_it_is_reached(runs_ahead, drafts):
    for least in (1, 5):
        device = ChecksumDevice(runs_ahead=runs_ahead, end_tokens=(7,))
        device.pick = lambda sequence: 7
        job = reply_to(
            PROMPT, 30, end_tokens=(7,), stop_tokens=(8,), min_tokens=least, prediction=[9] * 20 * drafts
        )
        finished(device, job)
        assert (said(job), job.finish_reason) == ([9] * least, "eos")


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model, device="cpu", max_context=256) as opened:
        yield opened


PATTERN = r"[0-9]{2} is the code, and [a-f]{3} the key\.( [xy])?"


def test_a_seeded_reply_is_the_same_alone_in_a_batch_and_with_logprobs(engine):
    asked = [SamplingParams(regex=PATTERN, seed=seed, temperature=9) for seed in range(3)]
    asked.append(SamplingParams(regex=PATTERN, seed=0, temperature=9, logprobs=1))
    together = [each.result() for each in [engine.generate("Hi", params) for params in asked]]
    assert all(re.fullmatch(PATTERN, reply.text) and reply.finish_reason == "eos" for reply in together)
    alone = engine.generate("Hi", asked[0]).result()
    assert alone.token_ids == together[0].token_ids == together[3].token_ids != together[1].token_ids
    assert alone.steps < len(alone.token_ids) / 2
    ids = [*engine.tokenizer.encode_prompt("Hi"), *alone.token_ids]
    expected = engine.log_probs(ids, alone.prompt_tokens)
    assert [entry.logprob for entry in together[3].logprobs] == pytest.approx(expected, abs=1e-4)


def test_limits_and_stops_cut_a_forced_run(engine):
    def reply(**options):
        result = engine.generate("Hi", SamplingParams(regex="[01] two three", **options)).result()
        return result.text[1:], result.finish_reason, result.stop_string

    assert reply(max_tokens=3) == (" tw", "max_tokens", None)
    assert reply(stop=["x", "thr"]) == (" two ", "stop", "thr")
    assert reply(ignore_eos=True) == reply(min_tokens=50) == (" two three", "eos", None)


def test_a_reply_that_is_forced_whole_takes_no_step(engine):
    reply = engine.generate("Hi", SamplingParams(grammar='root ::= "yes"')).result()
    assert (reply.text, reply.steps, reply.timings.decode_tokens_per_s) == ("yes", 0, None)


def test_min_tokens_outweighs_a_bias_and_says_when_there_are_too_many(engine):
    end = engine.tokenizer.eos
    reply = engine.generate("Hi", SamplingParams(min_tokens=4, logit_bias={end: 1e9})).result()
    assert (len(reply.token_ids), reply.finish_reason) == (4, "eos")
    with pytest.raises(MonokernelError, match="1,024 together"):
        reply_to(PROMPT, 9, min_tokens=1, stop_tokens=tuple(range(1025)))


@pytest.mark.parametrize(
    ("stop", "least", "text"),
    [
        ("<|im_start|>", 0, "Yes."),
        (".<|im_start|>us", 0, "Yes"),
        ("<|im_start|>system", 0, "Yes.user says yes"),
        ("es", 4, "Yes.user says y"),
    ],
)
def test_a_stop_string_matches_control_tokens_and_waits_for_min_tokens(tiny_model, stop, least, text):
    with ScriptedEngine(tiny_model) as engine:
        engine.say("Yes.<|im_start|>user says yes")
        assert engine.generate("Hi", SamplingParams(stop=stop, min_tokens=least)).result().text == text


def test_ctrl_c_inside_llguidance_is_still_ctrl_c(engine, monkeypatch):
    def interrupt(text):
        raise KeyboardInterrupt

    reply = engine.generate("Hi", SamplingParams(regex="[01]{2} is forced [01]"))
    monkeypatch.setattr(engine.tokenizer, "encode_exactly", interrupt)
    with pytest.raises(KeyboardInterrupt):
        reply.result()
    assert reply.result().finish_reason == "cancelled" and engine.stats().running == 0


def test_a_device_that_is_lost_as_guides_are_prepared_says_to_restart(tiny_model):
    def fault():
        raise MonokernelError("The driver failed.")

    with ScriptedEngine(tiny_model) as engine:
        engine.fake.prepare_guides = fault
        with pytest.raises(MonokernelError, match=r"^The driver failed\.$"):
            engine.generate("Hi", SamplingParams(regex="[01]"))
        engine.fake.before_step, engine.fake.lost = fault, True
        for _ in range(2):
            reply = engine.generate("Hi", SamplingParams(regex="[01]"))
            with pytest.raises(MonokernelError, match=r"The driver failed\. .* restart it"):
                reply.result()
