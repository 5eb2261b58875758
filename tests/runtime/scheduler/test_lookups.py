"""With `auto_lookup`, requests draft from their own tokens only while few of them run."""

import random

import pytest

from monokernel.runtime.scheduler.runner import Runner
from tests.runtime.fakes import PATHS, ChecksumDevice, Rules, continuation, reply_to, said


class Guessing(ChecksumDevice):
    """A lookup guesses the first `foresight` tokens of a reply. `uploads` has each history's length."""

    def __init__(self, foresight=0, **settings):
        super().__init__(**settings)
        self.uploads, self._foresight = [], foresight

    def set_tokens(self, slot, tokens, prediction=()):
        self.uploads.append(len(tokens))
        super().set_tokens(slot, tokens, prediction)

    def _detail(self, row, seen):
        if row.sampling.lookup and not self._histories[row.slot][1]:
            history = self._histories[row.slot][0]
            self._histories[row.slot] = (
                history,
                continuation(history[: row.sampling.reply_start], self._foresight),
            )
        return super()._detail(row, seen)


def run(device, *jobs, auto_lookup=True, burst=64):
    runner = Runner(device, burst, auto_lookup=auto_lookup)
    for job in jobs:
        runner.submit(job)
    for job in jobs:
        runner.wait(job)


def lookups(device):
    """For each launch, how many rows sample, and how many of them look up."""
    sampling = [[row.sampling for row in rows if row.sampling] for rows, _ in device.launches]
    return [(len(each), sum(how.lookup for how in each)) for each in sampling if each]


def test_a_crowd_neither_searches_nor_sends_histories_until_four_are_left():
    jobs = [reply_to([user], count) for user, count in enumerate([5, 10, 30, 30, 30, 30])]
    run(device := Guessing(foresight=30, slots=8), *jobs)
    assert lookups(device) == [(6, 0), (5, 0), (4, 4)]
    assert device.uploads == [11] * 4
    assert [said(job) for job in jobs[2:]] == [continuation([user], 30) for user in range(2, 6)]
    assert [bool(job.accepted) for job in jobs] == [False] * 2 + [True] * 4


def test_a_reply_stops_searching_while_a_crowd_passes_and_then_catches_up():
    runner = Runner(device := Guessing(slots=8), 64, auto_lookup=True)
    runner.submit(first := reply_to([9], 40))
    runner.wait(first, lambda: first.sampled == 5)
    for user in range(4):
        runner.submit(reply_to([user], 10))
    runner.wait(first)
    assert lookups(device) == [(1, 1), (5, 0), (1, 1)]
    assert (device.uploads, said(first)) == ([1, 16], continuation([9], 40))


def test_a_prediction_drafts_in_a_crowd_and_keeps_its_place_when_that_leaves():
    predicted = reply_to([9], 60, prediction=continuation([9], 60))
    run(device := Guessing(slots=8), predicted, *(reply_to([user], 3) for user in range(4)))
    assert lookups(device) == [(5, 0), (1, 1)]
    assert (device.uploads, predicted.steps + 1) == ([1], 8)


def test_a_constrained_reply_is_left_alone():
    run(device := Guessing(), reply_to([9], 20, rules=Rules()))
    assert not device.uploads and set(lookups(device)) == {(1, 0)}


@pytest.mark.parametrize("path", PATHS)
def test_lookups_that_find_nothing_add_no_launch_and_hold_no_more_pages(path):
    def counts(auto_lookup):
        runner = Runner(device := Guessing(max_context=1024, **PATHS[path]), 64, auto_lookup=auto_lookup)
        held = []
        device.before_step = lambda: held.append(runner.stats().pages_used)
        runner.submit(job := reply_to([1] * 30, 400, max_context=1024))
        job.limit = 1024  # As with no `max_tokens`.
        runner.wait(job, lambda: job.sampled == 350)
        return device.kinds, device.extensions, held

    (*plain, plain_held), (*looking, held) = counts(False), counts(True)
    assert looking == plain and held[0] == plain_held[0]
    assert all(pages * 32 < 30 + step + 8 + 64 + 256 + 32 for step, pages in enumerate(held))


def test_a_long_copy_outruns_its_pages_at_most_once_in_forty_steps():
    run(device := Guessing(foresight=1000, max_context=1024), job := reply_to([1], 1000, max_context=1024))
    assert said(job) == continuation([1], 1000)
    assert job.steps + 1 == 1000 // 8 and len(device.launches) <= 1 + job.steps // 40


@pytest.mark.parametrize("seed", range(12))
def test_replies_are_the_same_as_users_come_and_go(seed):
    draw = random.Random(seed)
    limits = PATHS[draw.choice(list(PATHS))] | draw.choice([{}, {"window": 40}, {"pages": 12}])
    device = Guessing(foresight=40, slots=7, runs_ahead=seed % 2, **limits)
    runner, jobs = Runner(device, draw.choice([3, 64]), auto_lookup=True), []
    for _ in range(25):
        prompt, count = [draw.randrange(3)] * draw.randint(1, 50), draw.randint(1, 70)
        extra = draw.choice([{}, {}, {"repeat_penalty": 2}, {"min_tokens": 3}, {"logprobs": 0}])
        runner.submit(job := reply_to(prompt, count, **extra))
        jobs.append((job, continuation(prompt, count)))
        if draw.random() < 0.25:
            runner.wait(job)
    for job, expected in jobs:
        runner.wait(job)
        assert said(job) == expected
    assert any(job.accepted for job, _ in jobs)
