from types import SimpleNamespace

from click.testing import CliRunner

from monokernel.bench.speculation import main, table


def reply(tokens, finish_reason, steps, drafted, accepted):
    return SimpleNamespace(**locals(), token_ids=tokens)


def test_tokens_a_step_leave_out_replies_that_end_in_a_loop():
    replies = [
        reply([*range(20), *range(19)], "eos", 9, 35, 30),
        reply([*range(40)], "max_tokens", 29, 15, 10),
        reply([7, *[1, 2, 3] * 13], "max_tokens", 9, 30, 30),
    ]
    assert table({"edits": replies, "prose": replies[2:]}).splitlines()[2:] == [
        "| edits | 2 | 1 | 40 | 50 | 40 | 2.00 |",
        "| prose | 0 | 1 | 0 | 0 | 0 | none |",
    ]


def test_synthetic_weights_are_refused():
    outcome = CliRunner().invoke(main, ["-m", "synthetic:qwen3-1.7b"])
    assert outcome.exit_code == 1 and "random weights" in outcome.output
