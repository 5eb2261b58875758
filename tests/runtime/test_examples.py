"""The programs in the docs, run as they stand."""

import re
from datetime import date
from pathlib import Path

import pytest

from monokernel import Engine
from monokernel.loader.model import load_model
from tests.runtime.scripted import ScriptedEngine

DOCS = Path(__file__).resolve().parents[2] / "docs"
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}<|im_start|>assistant: "
)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(page, index, engine, *arguments):
        monkeypatch.setattr("monokernel.Engine", lambda *_: engine, raising=False)
        monkeypatch.setattr("sys.argv", ["example.py", *arguments])
        exec(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)[index], {})
        return capsys.readouterr().out

    return run


def test_the_agent_runs_its_tools_recovers_from_a_bad_call_and_answers(run, tiny_model):
    engine = ScriptedEngine(load_model(tiny_model, chat_template=WITH_TOOLS))
    call = (
        '<tool_call>{"name": "days_between", "arguments": {"start": "2030-02-01", "end": "%s"}}</tool_call>'
    )
    replies = ['<tool_call>{"name": "today"}</tool_call>' + call % "March", call % "2030-03-01", "28 days."]
    start = engine._start

    def next_reply(*arguments):
        engine.say(replies.pop(0))
        return start(*arguments)

    engine._start = next_reply
    days = {date.today().isoformat()}
    assert run("agents.md", 0, engine, "model", "How long is February 2030?") == "28 days.\n"
    today, mistake, result = re.findall(r"tool: (.*?)<\|im_end\|>", engine.spell(engine.fake.seen), re.S)
    assert today in days | {date.today().isoformat()}
    assert ("valid date" in mistake, result) == (True, "28")


def test_the_typed_answer_is_valid_even_from_random_weights(run, tiny_model):
    output = run("agents.md", 1, Engine(tiny_model, device="cpu"))
    assert re.fullmatch("mood='(happy|angry)' wants_refund=(True|False)\n", output)


def test_the_concurrent_agents_share_their_system_text(run, tiny_model):
    output = run("agents.md", 2, Engine(tiny_model, device="cpu"))
    assert sorted(int(count) > 40 for count in re.findall(r"(\d+) of \d+ prompt", output)) == [
        False,
        True,
        True,
    ]


def test_the_apis_example_ends_with_a_cached_turn(run, tiny_model):
    assert int(run("api.md", 0, Engine(tiny_model, device="cpu")).split()[-1]) > 40
