"""The scheduler's choices, seen in what a device is asked to do."""

import sys

import pytest

from monokernel.limits import MAX_BURST, MAX_SLOTS, PAGE_SIZE
from monokernel.runtime.backends.interface import Capacity, Sampling
from monokernel.runtime.ids import packed
from monokernel.runtime.scheduler.batch import Decode
from monokernel.runtime.scheduler.request import Request
from monokernel.runtime.scheduler.runner import Runner
from monokernel.runtime.scheduler.scheduler import Scheduler
from tests.runtime.fakes import ChecksumDevice, Picks, continuation, reply_to, said


def text(length, first=0):
    return [(first + i) % 200 for i in range(length)]


def request(length, more, first=0):
    return Request(packed(text(length, first)), length + more, Sampling())


def scheduler_of(*requests, slots=MAX_SLOTS, pages=1000, context=4096):
    scheduler = Scheduler(Capacity(slots, context, pages))
    for each in requests:
        scheduler.add(each)
    return scheduler


def finish(runner, *jobs):
    """Run jobs that arrive together, check their replies, and return how much of each prompt was reused."""
    prompts = [list(job.tokens) for job in jobs]
    for job in jobs:
        runner.submit(job)
    for job, prompt in zip(jobs, prompts, strict=True):
        runner.wait(job)
        assert job.error is None
        assert said(job) == continuation(prompt, len(said(job)))
    return [job.cached_tokens for job in jobs]


def opened(**settings):
    device = ChecksumDevice(**settings)
    return device, Runner(device, MAX_BURST)


def test_decoding_comes_first_and_prefill_fills_the_rest():
    newcomer, decoders = request(3000, 5), [request(1, 50, first) for first in (1, 2, 3)]
    batch = scheduler_of(newcomer, *decoders).plan()
    assert batch.sampling == decoders
    assert [(row.slot, row.position) for row in batch.rows[3:]] == [(newcomer.slot, p) for p in range(13)]
    assert batch.steps == 1


def test_a_short_turn_passes_a_long_document_which_keeps_half_the_rows():
    document, page, turn = request(3000, 5, 1), request(300, 5, 2), request(5, 5, 3)
    slots = [row.slot for row in scheduler_of(document, page, turn).plan().rows]
    assert [slots.count(each.slot) for each in (document, page, turn)] == [8, 3, 5]


def test_the_rows_of_a_step_the_slots_and_the_prefill_chunk_are_three_limits():
    device, runner = opened(slots=7, rows=4, prefill_chunk=24)
    finish(runner, reply_to(text(90), 1))
    assert device.kinds == [("prefill", 72), ("prefill", 17), ("decode", 1)]

    device.kinds.clear()
    finish(runner, reply_to(text(60, 1), 1), reply_to(text(60, 2), 1))
    assert device.kinds[:2] == [("prefill", 24), ("prefill", 24)]

    device.kinds.clear()
    runner.submit(scoring := Picks(text(40, 3), 30))
    runner.wait(scoring)
    assert device.kinds == [("prefill", 24), ("prefill", 6), ("score", 4), ("score", 4), ("score", 2)]

    device.kinds.clear()
    running = []
    device.before_step = lambda: running.append(runner.stats().running)
    finish(runner, *(reply_to([100 + n], 5) for n in range(9)))
    assert (max(running), max(device.kinds)) == (7, ("decode", 4))


def test_with_more_slots_than_rows_the_oldest_decode_and_a_prompt_keeps_a_row():
    prompt, decoders = request(50, 5), [request(1, 50, first) for first in range(1, 7)]
    scheduler = Scheduler(Capacity(7, 128, 100, rows=4, prefill_chunk=24))
    for each in prompt, *decoders:
        scheduler.add(each)
    batch = scheduler.plan()
    assert (batch.sampling, batch.prefilling, batch.steps) == (decoders[:3], [(prompt, 1)], 1)


def test_a_burst_ends_with_its_shortest_request():
    assert scheduler_of(request(1, 40), request(1, 7)).plan().steps == 7
    assert scheduler_of(request(1, 1000)).plan().steps == MAX_BURST


def test_a_request_that_cannot_start_does_not_prevent_bursts():
    assert scheduler_of(request(1, 40), request(50, 7), slots=1).plan().steps == 40


def test_small_requests_do_not_overtake_a_large_one():
    first, large, small = request(3000, 9, 1), request(3000, 9, 2), request(1, 1, 3)
    scheduler = scheduler_of(first, large, small, pages=128)
    scheduler.plan()
    assert scheduler.running == [first]
    scheduler.remove(first)
    scheduler.plan()
    assert scheduler.running == [large, small]


def test_replies_that_could_each_fill_the_pool_start_together():
    requests = [request(1, 4095, first) for first in range(MAX_SLOTS)]
    assert scheduler_of(*requests, pages=128).plan().sampling == requests


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 64, 69, 70])
def test_reuse_is_exact_to_the_token_and_leaves_the_original_whole(shared):
    device, runner = opened()
    finish(runner, reply_to(text(70), 1))
    before = device.rows_run
    assert finish(runner, reply_to([*text(shared), 222, 223], 1)) == [shared]
    assert device.rows_run - before == 2
    assert finish(runner, reply_to(text(70), 1)) == [69]


def test_the_same_tokens_after_another_start_are_no_hit():
    _, runner = opened()
    assert finish(runner, reply_to(text(32) + text(40, 100), 1), reply_to(text(40, 100), 1)) == [0, 0]


def test_a_conversation_prefills_only_its_new_turn_and_copies_nothing():
    device, runner = opened()
    a, b = reply_to(text(20), 30), reply_to(text(20, 50), 30)
    finish(runner, a)
    finish(runner, b)
    assert finish(runner, reply_to([*a.tokens, 1, 2], 5)) == [49]
    assert device.copies == 0


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_steps_run_past_an_end_are_not_reused(runs_ahead):
    _, runner = opened(runs_ahead=runs_ahead)
    beyond = continuation([5], 20)
    finish(runner, reply_to([5], 50, end_tokens=beyond[3:4]))
    assert finish(runner, reply_to([5, *beyond], 2)) == [4]


def test_ten_requests_that_arrive_together_prefill_and_store_their_prompt_once():
    device, runner = opened(slots=10, max_context=4096)
    jobs = [reply_to([*text(3000), 200 + n, 7], 2, max_context=4096) for n in range(10)]
    assert finish(runner, *jobs) == [0] + [3000] * 9
    assert device.rows_run == 3000 + 10 * 3
    assert runner.stats().pages_cached == 3000 // PAGE_SIZE + 10


def test_a_follower_takes_over_the_prefill_of_a_cancelled_leader():
    device, runner = opened()
    leader, follower = reply_to(text(100), 5), reply_to(text(100), 1)
    device.before_step = lambda: device.steps_run == 2 and runner.cancel(leader)
    assert finish(runner, leader, follower) == [0, 48]
    assert device.rows_run == 100


def test_equal_replies_end_up_stored_once():
    _, runner = opened()
    finish(runner, reply_to([5], 97), reply_to([5], 97))
    assert runner.stats().pages_cached == 3 + 2


def test_idle_kv_is_evicted_oldest_first_and_from_its_end():
    _, runner = opened(pages=5)
    a, b, c = (text(2 * PAGE_SIZE - 2, first) for first in (0, 70, 140))
    for prompt in (a, b, c):
        finish(runner, reply_to(prompt, 1))
    assert [finish(runner, reply_to([*prompt, 9], 1)) for prompt in (c, b, a)] == [[62], [62], [32]]


@pytest.mark.parametrize("how", [{}, {"repeat_penalty": 1.1}])
def test_when_pages_run_out_the_youngest_waits_and_loses_no_token(how):
    device, runner = opened(pages=4)
    old, young = reply_to([1], 120, **how), reply_to([2], 120, **how)
    assert finish(runner, old, young) == [0, 0]
    assert [(len(said(job)), job.steps) for job in (old, young)] == [(120, 119)] * 2
    assert len(device.launches[0][0]) == 2
    assert device.rows_run > 240


def test_scoring_reuses_only_the_positions_that_it_does_not_ask_for():
    _, runner = opened()
    finish(runner, reply_to(text(100), 1))
    score = Picks(text(100), 40)
    runner.submit(score)
    runner.wait(score)
    assert score.right()
    assert score.cached_tokens == 40


def test_pages_are_mapped_once_in_hundreds_of_tokens():
    device = ChecksumDevice(max_context=1024)
    device.pick = lambda tokens: len(tokens) % 200
    job, runner = reply_to([0], 1000, max_context=1024), Runner(device, 1)
    runner.submit(job)
    runner.wait(job)
    assert (said(job), device.mappings) == (text(1000, 1), 4)


def test_the_work_of_a_step_does_not_grow_with_the_context():
    class Tokens(list):
        touched = 0

        def __getitem__(self, index):
            part = super().__getitem__(index)
            Tokens.touched += len(part) if isinstance(index, slice) else 1
            return part

    def work(length):
        """Python calls and tokens read in 64 steps of a decoder, beside a prefill, a follower and a queue."""
        sizes = [(length, 1), (length + 1600, 2), (length + 1600, 2), (32768 - 99, 3)]
        requests = [Request(Tokens(text(size, first)), size + 99, Sampling()) for size, first in sizes]
        scheduler = scheduler_of(*requests, pages=2 * length // PAGE_SIZE + 1024, context=32768)

        def step():
            batch = scheduler.plan()
            batch.commit(1)
            for each in batch.sampling if isinstance(batch, Decode) else ():
                each.evaluated = len(each.tokens)
                each.tokens.append(7)

        step()
        requests[0].evaluated = requests[1].evaluated = length - 1
        step()
        calls, Tokens.touched, previous = [], 0, sys.getprofile()
        sys.setprofile(lambda *event: calls.append(None))
        for _ in range(64):
            step()
        sys.setprofile(previous)
        assert (len(scheduler.running), requests[2].pages) == (3, [])
        return len(calls), Tokens.touched

    assert work(30 * 1024) == work(1024)
