"""Wide prefill's passes and slices, seen in what a device is asked to do. No test here reads a clock."""

from dataclasses import replace
from itertools import pairwise

import pytest

from monokernel import MonokernelError
from monokernel.limits import MAX_BURST, PAGE_SIZE
from monokernel.runtime.backends.interface import NON_FINITE, Capacity, Sampling, Wide
from monokernel.runtime.scheduler.batch import Decode, WidePrefill
from monokernel.runtime.scheduler.request import Request
from monokernel.runtime.scheduler.runner import Runner
from monokernel.runtime.scheduler.scheduler import Scheduler
from tests.runtime.fakes import WIDE, ChecksumDevice, Picks, continuation, next_token, reply_to, said
from tests.runtime.scheduler.test_runner import wait_for_tokens
from tests.runtime.scheduler.test_scheduler import finish, request, text

#: Qwen3-1.7B, by the design's estimates: a layer takes 0.3 ms for 1,024 tokens, and 0.075 ms for 128.
H100 = Wide(1024, 28, 48, 0.55e-3, layer_seconds=43e-6, token_seconds=0.25e-6, position_seconds=0)
#: Every slice is one layer.
SLOW = replace(WIDE, layer_seconds=0.1)


def slower(wide, times):
    costs = ("step_seconds", "layer_seconds", "token_seconds")
    return replace(wide, **{name: times * getattr(wide, name) for name in costs})


def opened(wide=WIDE, prefill="auto", **settings):
    device = ChecksumDevice(prefill=prefill, wide=wide, **settings)
    return device, Runner(device, MAX_BURST)


def planned(*requests, wide=H100, prefill="auto"):
    """Every batch until the last request has its first token. Those of one token decode throughout."""
    scheduler = Scheduler(Capacity(16, 4096, 2048, prefill=prefill, wide=wide))
    for each in requests:
        scheduler.add(each)
    batches, length = [], len(requests[-1].tokens)
    while len(requests[-1].tokens) == length:
        batches.append(batch := scheduler.plan())
        batch.commit(batch.steps)
        for each in batch.sampling if isinstance(batch, Decode) else ():
            each.evaluated = len(each.tokens)
            each.tokens.append(7)
    return batches


def slices(batches):
    return [batch.work for batch in batches if isinstance(batch, WidePrefill)]


def passes(works):
    return [[len(span.tokens) for span in work.spans] for work in works if work.layers.start == 0]


def kinds(device):
    return [kind for kind, _ in device.kinds]


def run_until(runner, job, condition):
    runner.wait(job, condition)
    assert condition()


@pytest.mark.parametrize(
    ("prefill", "lengths", "expected"),
    [
        ("auto", [48], []),
        ("auto", [49], [[48]]),
        ("auto", [3072], [[1024], [1024], [1023]]),
        ("auto", [1024 + 48], [[1024]]),
        ("auto", [1024 + 49], [[1024], [48]]),
        ("auto", [128 + 8], [[128]]),
        ("auto", [128 + 9], [[136]]),
        ("auto", [21, 21], []),
        ("auto", [21, 21, 21], [[20, 20, 20]]),
        ("auto", [301, 201, 101], [[300, 100, 200]]),
        ("wide", [1], []),
        ("wide", [2], [[1]]),
        ("wide", [1024 + 2], [[1024], [1]]),
        ("wide", [128 + 8], [[135]]),
        ("steps", [3072], []),
    ],
)
def test_prompts_are_packed_into_passes_and_what_is_too_short_goes_in_steps(prefill, lengths, expected):
    requests = [request(length, 99, first) for first, length in enumerate(lengths)]
    assert passes(slices(planned(*requests, prefill=prefill))) == expected


def test_a_card_on_which_no_pass_beats_steps_runs_one_only_if_forced():
    for prefill, expected in (("auto", []), ("wide", [[1024], [975]])):
        batches = planned(request(2000, 9), wide=replace(H100, least=1025), prefill=prefill)
        assert passes(slices(batches)) == expected


def test_a_turn_passes_a_document_which_keeps_half_of_each_pass():
    batches = planned(request(3000, 9, 1), request(900, 9, 2), request(129, 9, 3))
    assert passes(slices(batches)) == [[512, 128, 384]]
    assert not slices(planned(request(3000, 9, 1), request(9, 9, 2)))


@pytest.mark.parametrize("times", [1, 10])
def test_beside_ten_users_a_long_prompt_takes_turns_with_their_steps(times):
    wide, step = slower(H100, times), times * 1.55e-3
    batches = planned(*(request(1, 99, 100 + n) for n in range(10)), request(3072, 9), wide=wide)
    assert [type(batch) for batch in batches] == [Decode, WidePrefill] * (len(batches) // 2) + [Decode]
    assert {len(batch.sampling) for batch in batches[:-1:2]} == {10}
    gaps = [step + len(work.layers) * wide.seconds(work.spans) for work in slices(batches)]
    assert max(gaps) < times * 3e-3 and step + sum(gaps) < times * 80e-3


@pytest.mark.parametrize(("times", "layers"), [(1, {28}), (10, {4, 5}), (100, {1})])
def test_with_nobody_decoding_slices_are_long_but_bounded(times, layers):
    works = slices(planned(request(1025, 9), wide=slower(H100, times)))
    assert {len(work.layers) for work in works} == layers


def test_a_pass_is_shortened_until_a_layer_fits_in_a_launch():
    wide = replace(H100, layers=2, token_seconds=3e-3)
    assert passes(slices(planned(request(385, 9), wide=wide))) == [[128]] * 3
    assert passes(slices(planned(request(129, 9), wide=slower(wide, 99)))) == [[64]] * 2


def test_the_work_between_a_step_and_a_slice_does_not_grow_with_the_users():
    class Watched(Request):
        looks = 0

        def __getattribute__(self, name):
            Watched.looks += 1
            return super().__getattribute__(name)

    scheduler = Scheduler(Capacity(16, 4096, 2048, prefill="auto", wide=H100))
    for each in (*(Watched([100 + n], 99, Sampling()) for n in range(10)), request(1025, 9)):
        scheduler.add(each)
    assert [type(scheduler.plan()) for _ in range(3)] == [Decode, WidePrefill, Decode]
    Watched.looks = 0
    assert isinstance(scheduler.plan(), WidePrefill) and Watched.looks == 0


def test_pages_are_published_only_after_the_last_layer():
    device, runner = opened(SLOW)
    runner.submit(job := reply_to(text(97), 5))
    run_until(runner, job, lambda: device.steps_run == 4)
    runner.cancel(job)
    assert finish(runner, reply_to(text(97), 1), reply_to(text(97), 1)) == [0, 96]


def test_a_cancel_takes_effect_within_a_slice_and_the_rest_of_the_pass_goes_on():
    device, runner = opened(SLOW)
    leaving, staying = reply_to(text(41), 5), reply_to(text(41, 50), 5)
    device.before_step = lambda: device.steps_run == 1 and runner.cancel(leaving)
    finish(runner, leaving, staying)
    assert [set(work.dropped) for work in device.slices] == [set(), set(), {0}, {0}, {0}]
    assert (leaving.finish_reason, len(said(staying))) == ("cancelled", 5)


def test_a_pass_is_given_up_with_its_last_member():
    device, runner = opened(SLOW)
    runner.submit(job := reply_to(text(90), 5))
    device.before_step = lambda: device.steps_run == 1 and runner.cancel(job)
    runner.wait(job)
    finish(runner, reply_to(text(41, 50), 1))
    assert [work.layers.start for work in device.slices] == [0, 1, 0, 1, 2, 3, 4]


def test_a_member_whose_pages_an_elder_needs_leaves_the_pass_and_starts_again():
    device, runner = opened(replace(SLOW, layers=80), pages=5)
    runner.submit(old := reply_to([150], 70))
    finish(runner, reply_to(text(60), 2), young := reply_to(text(30, 70), 2))
    assert device.slices[79].dropped == {1} and passes(device.slices) == [[59, 29], [29]]
    runner.wait(old)
    assert (said(old), len(said(young))) == (continuation([150], 70), 2)


def test_ten_requests_that_arrive_together_prefill_and_store_their_prompt_once():
    device, runner = opened(H100, slots=10, max_context=2048)
    jobs = [reply_to([*text(1100), *[200 + n] * 20], 2, max_context=2048) for n in range(10)]
    assert finish(runner, *jobs) == [0] + [1100] * 9
    assert passes(device.slices) == [[1024], [95], [19] * 9]
    assert runner.stats().pages_cached == 1100 // PAGE_SIZE + 2 * 10


def test_no_token_waits_for_both_a_slice_and_a_newcomer_and_a_stream_of_them_starves_no_pass():
    device, runner = opened(SLOW, slots=16)
    runner.submit(decoder := reply_to([150], 100))
    runner.submit(document := reply_to(text(97), 1))
    device.set_tokens = lambda *given, own=device.set_tokens: (own(*given), device.kinds.append(("join", 0)))
    device.before_step = lambda: runner.submit(reply_to([200 + device.steps_run], 1, repeat_penalty=2))
    runner.wait(document)
    order = "".join(kind[0] for kind in kinds(device))
    assert order.count("s") == 5 and len(decoder.chunks) == order.count("d") < 20
    assert all(between.replace("j", "") == "ddd" for between in order.split("s")[1:-1])
    assert "dj" in order and "sdj" not in order and "sj" not in order


def test_a_newcomer_that_arrives_in_the_last_slice_does_not_wait_for_a_burst():
    device, runner = opened(SLOW)
    decoder, prompt, late = reply_to([150], 100), reply_to(text(41), 80), reply_to([151], 1)
    device.before_step = lambda: (
        device.kinds[-1][0] == "slice" and len(device.slices) == 5 and runner.submit(late)
    )
    for job in (decoder, prompt):
        runner.submit(job)
    runner.wait(late)
    assert len(prompt.chunks) == 3


def test_logits_come_from_a_pass_a_tile_at_a_time_and_only_where_they_are_wanted():
    device, runner = opened(replace(H100, tokens=192), max_context=512)
    runner.submit(job := Picks(text(400), 200))
    runner.wait(job)
    tiles = [("tile", 56), ("tile", 64), ("tile", 64)]
    assert device.kinds == [("slice", 192), ("slice", 192), *tiles, ("score", 16)]
    assert [work.scored for work in device.slices] == [False, True] and job.right()


def test_tiles_take_turns_with_steps_and_the_next_pass_waits_for_them():
    device, runner = opened(replace(H100, tokens=192, layers=1), max_context=512)
    first, second, decoder = Picks(text(100), 0), Picks(text(200, 1), 0), reply_to([150], 100)
    for job in (first, second, decoder):
        runner.submit(job)
    runner.wait(second)
    assert device.kinds[1::2] == [
        *[("slice", 192), ("tile", 64), ("tile", 36), ("tile", 28), ("tile", 64)],
        *[("slice", 108), ("tile", 64), ("tile", 44)],
    ]
    assert set(kinds(device)[::2]) == {"decode"} and first.right() and second.right()


@pytest.mark.parametrize("prefill", ["wide", "steps"])
def test_a_reply_goes_on_while_logits_are_read_and_they_get_one_piece_ahead(prefill):
    device, runner = opened(replace(H100, tokens=192, layers=1), prefill, max_context=512)
    job, decoder, pieces = Picks(text(192), 0, eager=False), reply_to([150], 400, max_context=512), []

    def consume(position, logits):
        job.keep(position, logits)
        wait_for_tokens(runner, decoder, len(decoder.chunks) + 10)  # This is refused within a turn.
        pieces.append(sum(kind in ("tile", "score") for kind in kinds(device)))

    runner.submit(decoder)
    job.run(runner, consume)
    assert job.right() and pieces == [*range(2, len(pieces) + 1), len(pieces)]


def test_a_prompt_waits_without_launches_for_a_pass_whose_logits_are_unread():
    device, runner = opened(replace(H100, tokens=192, layers=1), max_context=512)
    runner.submit(job := Picks(text(128), 0, eager=False))
    runner.wait(job, lambda: job.paused)
    runner.submit(prompt := reply_to(text(100, 1), 1))
    for _ in range(8):
        runner._take_turn()
    assert device.kinds == [("slice", 128), ("tile", 64)]
    job.read(job.keep)
    runner.wait(prompt)
    job.read(job.keep)
    assert job.right() and said(prompt) == continuation(text(100, 1), 1)


@pytest.mark.parametrize(("column", "kept"), [(slice(None), False), (7, True)])
def test_any_non_finite_logit_is_an_error_and_a_whole_row_of_them_drops_the_cache(column, kept):
    device, runner = opened(replace(H100, tokens=192), max_context=512)
    score = device.score_wide

    def spoiled(first, count):
        logits = score(first, count)
        logits[5, column] = float("nan")
        return logits

    device.score_wide, job = spoiled, Picks(text(192), 0, eager=False)
    with pytest.raises(MonokernelError, match="position 5 are not finite"):
        job.run(runner, job.keep)
    assert finish(runner, reply_to(text(60), 1)) == [59 * kept]
    assert job.done and not job.picks


def test_rows_keep_their_numbers_when_an_earlier_span_is_dropped():
    device, runner = opened(SLOW)
    leaving, job = reply_to(text(31, 50), 5), Picks(text(60), 10)
    device.before_step = lambda: runner.cancel(leaving)
    for each in (leaving, job):
        runner.submit(each)
    runner.wait(job)
    assert device.kinds[-2:] == [("tile", 24), ("tile", 26)] and job.right()


def test_a_fault_in_a_slice_fails_what_ran_and_spares_what_waited():
    def fault():
        if device.steps_run == 2:
            device.before_step = lambda: None
            raise MonokernelError("the kernel timed out")

    device, runner = opened(SLOW, slots=1)
    device.before_step = fault
    runner.submit(first := reply_to(text(90), 5))
    assert finish(runner, reply_to(text(90), 5)) == [0]
    assert (str(first.error), runner.stats().fault) == ("the kernel timed out", None)


def test_a_non_finite_row_fails_alone_and_the_pass_beside_it_starts_again():
    device, runner = opened(SLOW)
    device.pick = lambda tokens: NON_FINITE if tokens[0] == 150 and len(tokens) == 3 else next_token(tokens)
    runner.submit(bad := reply_to([150], 10))
    finish(runner, reply_to(text(90), 5))
    assert "not finite" in str(bad.error)
    assert [work.layers.start for work in device.slices] == [0, 1, 0, 1, 2, 3, 4]


def test_ctrl_c_in_a_slice_keeps_the_earlier_passes_and_the_neighbour():
    def interrupt():
        if len(device.slices) == 7:
            device.before_step = lambda: None
            raise KeyboardInterrupt

    device, runner = opened(SLOW, max_context=256)
    job, neighbour = reply_to(text(200), 5, max_context=256), reply_to([150], 30)
    device.before_step = interrupt
    for each in (job, neighbour):
        runner.submit(each)
    with pytest.raises(KeyboardInterrupt):
        runner.wait(job)
    assert finish(runner, reply_to(text(200), 5, max_context=256)) == [96]
    runner.wait(neighbour)
    assert (job.finish_reason, said(neighbour)) == ("cancelled", continuation([150], 30))


def test_a_page_may_be_exchanged_for_its_twin_between_slices():
    """Logits are never cached, so the second request evaluates its first page again."""
    device, runner = opened(replace(SLOW, tokens=40))
    finish(runner, reply_to(text(33), 1))
    runner.submit(decoder := reply_to([150], 60))
    wait_for_tokens(runner, decoder, 1)
    runner.submit(job := Picks(text(80), 0))
    first_pages = []
    device.before_step = lambda: job.pages and first_pages.append(device._tables[job.slot][0])
    runner.wait(job)
    assert job.right() and sum(a != b for a, b in pairwise(first_pages)) == 1
