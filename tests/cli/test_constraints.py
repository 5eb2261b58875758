"""The options that constrain a reply, on a model whose weights are random."""

import json
import re

import pytest

SCHEMA = '{"enum": [{"é": 1}, {"é": 2}]}'
GRAMMAR = 'root ::= "é" [0-9]{3}\n'


@pytest.fixture(params=[("generate", "-f", "-"), ("chat",)], ids=["generate", "chat"])
def command(request, tiny_model):
    return (*request.param, "-m", tiny_model, "--device", "cpu", "--no-think", "-s", 1, "-n", 40)


@pytest.fixture
def answer(cli, command):
    def run(*options):
        result = cli(*command, *options, stdin="hi\n")
        assert (result.exit_code, "ended by eos" in result.stderr) == (0, True), result.stderr
        return result.stdout.removesuffix("\n")

    return run


def test_the_answer_keeps_to_a_schema_a_grammar_or_a_regex(answer, tmp_path):
    (tmp_path / "schema").write_text(SCHEMA, "utf-16")
    (tmp_path / "grammar").write_text(GRAMMAR, "utf-8-sig", newline="\r\n")
    for options in (("-j", SCHEMA), ("-jf", tmp_path / "schema")):
        assert json.loads(answer(*options)) in ({"é": 1}, {"é": 2})
    for options in (
        ("--grammar", GRAMMAR),
        ("--grammar-file", tmp_path / "grammar"),
        ("--regex", "é[0-9]{3}"),
    ):
        assert re.fullmatch("é[0-9]{3}", answer(*options))


def test_min_tokens_holds_off_an_end_that_is_sure_to_come(answer):
    wanting_to_end = ("-l", "258+1000", "-l", "126+100")
    assert (answer(*wanting_to_end), answer(*wanting_to_end, "--min-tokens", 3)) == ("", "~~~")


def test_a_constraint_that_cannot_be_enforced_is_refused_before_any_reply(refusal, command):
    assert "uniqueItems" in refusal(*command, "-j", '{"type": "array", "uniqueItems": true}', stdin="hi\n")
    assert "both come from stdin" in refusal(*command, "-jf", "-", stdin="{}\n")
