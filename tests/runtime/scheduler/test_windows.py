"""Which window pages are held and which stay cached, at gpt-oss's window and with a real pool's size."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monokernel.limits import MAX_BURST, MAX_SLOTS, PAGE_SIZE, WIDE_TOKENS
from monokernel.runtime.backends.interface import Capacity
from monokernel.runtime.scheduler.pages import pages_for
from monokernel.runtime.scheduler.runner import Runner
from monokernel.runtime.scheduler.scheduler import Scheduler
from tests.runtime.fakes import WIDE, ChecksumDevice, Cramped, Picks, continuation, reply_to, said
from tests.runtime.scheduler.test_scheduler import finish

WINDOW, CONTEXT = 128, 8192
#: A window that begins within a page, the page before it, and the longest launch.
MOST_HELD = (WINDOW + WIDE_TOKENS) // PAGE_SIZE + 2
PATHS = {"steps": {}, "wide": {"prefill": "wide", "wide": replace(WIDE, tokens=WIDE_TOKENS, layers=1)}}


def text(length, seed=0):
    return Random(seed).choices(range(200), k=length)


def ask(prompt, count=2, **how):
    return reply_to(prompt, count, max_context=CONTEXT, **how)


def opened(slots=1, path="steps", **limits):
    device = ChecksumDevice(slots, CONTEXT, window=WINDOW, **PATHS[path], **limits)
    return device, Runner(device, MAX_BURST)


def cramped(slots=1):
    """Short launches, and so a pool that a few hundred tokens wear out: 8 pages to run in, and 18 more."""
    device = ChecksumDevice(slots, CONTEXT, window=WINDOW, for_a_slot=26)
    return device, Runner(device, 4)


def watch(device, runner):
    held = []
    device.before_step = lambda: held.append(runner.stats().window_pages_used)
    return held


@given(slots=st.integers(1, MAX_SLOTS), window=st.integers(1, 5000), pages=st.integers(1, 20_000))
def test_the_window_pool_grows_with_the_other_and_serves_any_real_launch(slots, window, pages):
    capacity = Capacity(slots, pages * PAGE_SIZE, pages, window=window, **PATHS["wide"])
    assert capacity.window_pages <= replace(capacity, pages=pages + 1).window_pages <= pages + 1
    assert Scheduler(capacity).windows.window_pages == capacity.window_pages
    short = slots * pages_for(window + WIDE_TOKENS)
    assert Capacity(slots, window + WIDE_TOKENS, short, window=window).window_pages == short


def test_a_pool_that_a_launch_could_exhaust_is_refused():
    with pytest.raises(ValueError, match="lacks the window pages for launches of 1024"):
        Scheduler(Cramped(2, CONTEXT, 512, window=WINDOW, for_a_slot=MOST_HELD - 1))


@pytest.mark.parametrize("path", PATHS)
def test_a_long_prompt_takes_whole_launches_in_a_few_pages_and_its_next_turn_only_what_is_new(path):
    device, runner = opened(path=path)
    held = watch(device, runner)
    finish(runner, first := ask(text(4100), 10))
    assert max(held) <= MOST_HELD and runner.stats().window_pages < pages_for(4100) / 2
    assert [count for _, count in device.kinds[:4]] == [WIDE_TOKENS] * 4
    before = device.rows_run
    assert finish(runner, ask([*first.tokens, 1, 2, 3], 1)) == [4109]
    assert (device.rows_run - before, device.copies) == (4, 0)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_one_burst_of_drafts_goes_on_past_the_whole_pool(runs_ahead):
    device, runner = opened(runs_ahead=runs_ahead, prefill_chunk=1, for_a_slot=MOST_HELD)
    device.pick, held = lambda sequence: len(sequence) % 200, watch(device, runner)
    expected = [position % 200 for position in range(1, 1501)]
    runner.submit(job := ask([0], 1500, prediction=expected))
    runner.wait(job)
    assert said(job) == expected and job.accepted > 1300
    assert len(device.launches) == 1 and max(held) <= MOST_HELD


@pytest.mark.parametrize(("slots", "together"), [(1, False), (1, True), (4, True)])
def test_ten_users_prefill_their_system_prompt_once(slots, together):
    device, runner = opened(slots, "wide")
    jobs = [ask([*text(3000), 200 + user, *text(60, user)]) for user in range(10)]
    cached = finish(runner, *jobs) if together else [finish(runner, job)[0] for job in jobs]
    assert cached == [0] + [3000] * 9
    assert device.rows_run == 3000 + 10 * 62


def test_the_ends_of_old_turns_leave_room_for_a_new_prompt():
    runner = Runner(ChecksumDevice(1, CONTEXT, window=WINDOW, for_a_slot=80), 4)
    for seed in range(20):
        finish(runner, ask(text(4 * PAGE_SIZE, seed + 1), 1))
    finish(runner, ask(text(600), 1))
    assert finish(runner, ask([*text(200), 201])) == [200]


def test_a_branch_is_kept_for_the_next_in_line_however_long_the_rest():
    _, runner = cramped()
    jobs = [ask([*text(300), 200 + user, *text(900, user)]) for user in range(3)]
    assert finish(runner, *jobs) == [0, 300, 300]


def test_a_branch_that_nobody_foresaw_is_prefilled_twice_and_then_kept():
    _, runner = cramped()
    jobs = [ask([*text(300), 200 + user, *text(900, user)]) for user in range(4)]
    assert [finish(runner, job)[0] for job in jobs] == [0, 0, 300, 300]


@pytest.mark.parametrize("early", [0, 31])
def test_the_end_of_a_reply_outlasts_the_middle_of_a_long_text(early):
    _, runner = cramped()
    finish(runner, turn := ask(text(20), 243))
    finish(runner, ask(text(1000, 1)))
    assert finish(runner, ask([*turn.tokens[: 262 - early], 201])) == [262 - early]


@pytest.mark.parametrize(("length", "cached"), [(287, 287), (286, 0)])
def test_a_match_needs_all_that_its_next_row_sees_and_no_more(length, cached):
    _, runner = cramped()
    finish(runner, ask(text(321), 1))
    finish(runner, ask(text(1000, 1)))  # It leaves the positions from 160 on, and row 287 sees those.
    assert finish(runner, ask([*text(length), 201])) == [cached]


def test_a_prefix_that_is_in_use_keeps_the_page_before_its_window():
    _, runner = cramped()
    for user in range(6):
        finish(runner, ask([*text(320), 200 + user, *text(200, user)]))
    assert finish(runner, ask([*text(300), 210])) == [300]


def test_the_end_of_a_turn_stays_one_when_another_request_runs_through_it():
    _, runner = cramped()
    finish(runner, ask(text(201), 1))
    runner.submit(job := Picks(text(400), 0))
    runner.wait(job)
    finish(runner, ask(text(1000, 1)))
    assert finish(runner, ask([*text(200), 201])) == [200]


def test_a_text_shorter_than_the_window_is_evicted_from_its_end():
    runner = Runner(ChecksumDevice(1, CONTEXT, window=512, for_a_slot=20), 4)
    finish(runner, ask(text(13 * PAGE_SIZE), 1))
    finish(runner, ask(text(10 * PAGE_SIZE - 1, 1), 1))
    assert finish(runner, ask(text(13 * PAGE_SIZE), 1)) == [10 * PAGE_SIZE]


def test_a_next_turn_copies_nothing_though_it_evicts():
    device = ChecksumDevice(1, 256, window=WINDOW)
    runner = Runner(device, MAX_BURST)
    finish(runner, ask(text(100, 1), 1), ask(text(100), 1))
    assert (finish(runner, ask(text(200), 1)), device.copies) == ([100], 0)


def test_replies_that_turn_out_alike_share_their_window_pages():
    _, runner = cramped(2)
    finish(runner, ask(text(20), 400), ask(text(20), 400))
    stats = runner.stats()
    assert stats.window_pages_cached == stats.pages_cached == 419 // PAGE_SIZE + 2


@pytest.mark.parametrize("early", [0, 31])
def test_a_prompts_end_and_the_text_before_it_outlast_a_long_reply(early):
    _, runner = cramped()
    finish(runner, ask(prompt := text(320), 600))
    assert finish(runner, ask([*prompt[: 320 - early], 201])) == [320 - early]
    assert finish(runner, ask([*prompt[:200], 202])) == [200]


def test_a_match_without_its_window_falls_back_to_the_last_that_has_one_and_is_then_restored():
    _, runner = cramped()
    finish(runner, ask(text(256), 1))
    finish(runner, ask(document := text(2000)))
    assert finish(runner, ask([*document[:1000], 201])) == [256]
    assert finish(runner, ask([*document[:1000], 202])) == [1000]


def test_scoring_resumes_from_where_it_last_began():
    device, runner = cramped()
    held = watch(device, runner)
    for job in (jobs := [Picks(text(400) + text(300, seed), 400) for seed in (1, 2)]):
        runner.submit(job)
        runner.wait(job)
    assert all(job.right() for job in jobs) and [job.cached_tokens for job in jobs] == [0, 400]
    assert max(held) <= 8


def test_a_cancelled_prompt_goes_on_from_where_it_was():
    device, runner = cramped()
    runner.submit(job := ask(prompt := text(1500)))
    runner.wait(job, lambda: job.evaluated >= 1000)
    reached = job.evaluated
    runner.cancel(job)
    runner.submit(again := ask(prompt))
    runner.wait(again)
    assert (again.cached_tokens, said(again)) == (reached, continuation(prompt, 2))
    assert device.rows_run == 1501
