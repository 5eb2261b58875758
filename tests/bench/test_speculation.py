from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from monokernel import Engine
from monokernel.bench.measures.speculation_estimate import Counts, Transcript, replay
from monokernel.bench.measures.speculation_tasks import TASKS, Task, held_out
from monokernel.bench.speculation import loops, main, measure, report, table


def reply(tokens, finish_reason, steps, drafted, accepted):
    return SimpleNamespace(**locals(), token_ids=tokens)


def test_tokens_a_step_leave_out_replies_that_end_in_a_loop():
    replies = [
        reply([*range(20), *range(19)], "eos", 9, 35, 30),
        reply([*range(40)], "max_tokens", 29, 15, 10),
        reply([7, *[1, 2, 3] * 13], "max_tokens", 9, 30, 30),
    ]
    assert table({"edits": replies, "prose": replies[2:]}).splitlines()[2:] == [
        "| edits | 2 | 1 | 40 | 50 | 40 | 2.00 | 1.92 (1.83) | 2.48 | 1.30 (1.28) |",
        "| prose | 0 | 1 | 0 | 0 | 0 | none | none | none | none |",
    ]


def test_a_reply_that_counts_through_one_phrase_is_a_loop():
    assert loops([token for number in range(100, 110) for token in (1, 2, 3, 4, 5, 6, 7, number)])
    assert not loops([1, 2, 3, 4, 5, *range(100, 130), 1, 2, 3, 4, 5])


def test_the_estimate_gives_back_the_steps_that_were_timed():
    assert 1 / Counts(steps=10).speed() == pytest.approx(512 / 505, abs=0.002)
    assert 8 / Counts(steps=10, drafted=70, accepted=70).speed() == pytest.approx(632 / 540, abs=0.002)


def test_users_share_the_free_rows():
    copy = Transcript([*range(100, 800), *range(100, 800)], 708, 2000)
    found = {users: replay([copy], users).tokens_a_step for users in (1, 2, 4, 8, 9)}
    assert found == pytest.approx({1: 8, 2: 4, 4: 2, 8: 1, 9: 16 / 9}, rel=0.15)


def test_a_replay_counts_what_the_engine_did(tiny_model):
    tasks = [Task("chat", [{"role": "user", "content": "ab ab ab"}], seed=seed) for seed in (None, 1)]
    with Engine(tiny_model, device="cpu", max_context=128, speculate="lookup") as engine:
        answers = measure(engine, tasks, 40)
    assert any(0 < each.reply.accepted < each.reply.drafted for each in answers)
    for each in answers:
        made = each.reply
        assert replay([each.transcript], 1) == Counts(1, made.steps + 1, made.drafted, made.accepted)
    assert "\n| all | " in report(answers, whole=True)


def test_the_held_out_requests_are_new_and_each_ends_with_its_user():
    asked = {task.messages[-1]["content"] for task in held_out()}
    assert len(asked) == 40 and asked.isdisjoint(task.messages[-1]["content"] for task in TASKS)
    assert {task.messages[-1]["role"] for task in held_out()} == {"user"}


def test_synthetic_weights_are_refused():
    outcome = CliRunner().invoke(main, ["-m", "synthetic:qwen3-1.7b"])
    assert outcome.exit_code == 1 and "random weights" in outcome.output
