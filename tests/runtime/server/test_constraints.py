"""Each way to constrain a reply over HTTP holds a model that wants to say something else."""

import json
import re

import openai
import pydantic
import pytest

from tests.runtime.server.harness import HELLO

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [7]}},
    "required": ["a"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "%s", "arguments": {"a": %d}}\n</tool_call>'


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA, **fields}}


def calls(reply):
    (choice,) = reply.choices
    made = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]
    assert choice.finish_reason == ("tool_calls" if made else "stop")
    return made


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA, "grammar": "", "response_format": {"type": "text"}},
        {"regex": r'\{"a": [7]\}'},
        {"grammar": r'root ::= "{\"a\": " [7] "}"'},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_spelling_of_a_constraint_holds_on_both_routes(scripted, fields):
    scripted.engine.say('{"a": 8}')
    chat, text = scripted.chat(extra_body=fields), scripted.complete("a", extra_body=fields)
    assert json.loads(chat.choices[0].message.content) == json.loads(text.choices[0].text) == {"a": 7}
    assert chat.choices[0].finish_reason == text.choices[0].finish_reason == "stop"


def test_json_object_asks_for_an_object_and_an_empty_schema_for_any_value(scripted):
    scripted.engine.say("[1]")
    reply = scripted.chat(response_format={"type": "json_object"}, max_tokens=1)
    assert reply.choices[0].message.content == "{"
    assert scripted.chat(extra_body={"json_schema": {}}).choices[0].message.content == "[1]"


def test_the_client_parses_a_streamed_reply_into_its_model(scripted):
    class Answer(pydantic.BaseModel):
        sure: bool

    scripted.engine.say('{"sure": true, "why": 1}')
    with scripted.openai.chat.completions.stream(model="", messages=HELLO, response_format=Answer) as events:
        assert events.get_final_completion().choices[0].message.parsed == Answer(sure=True)


def test_every_one_of_more_replies_than_slots_is_constrained(scripted):
    scripted.engine.say("no")
    reply = scripted.chat(n=18, extra_body={"regex": "[0-9]{2}"})
    assert [bool(re.fullmatch("[0-9]{2}", c.message.content)) for c in reply.choices] == [True] * 18


def test_a_strict_tool_gets_its_schemas_arguments_and_need_not_be_called(scripted):
    scripted.engine.say(CALL % ("f", 8))
    assert calls(scripted.chat(tools=[tool("f")])) == [("f", {"a": 8})]
    assert calls(scripted.chat(tools=[tool("f", strict=True)], parallel_tool_calls=False)) == [
        ("f", {"a": 7})
    ]
    scripted.engine.say("No.")
    assert calls(scripted.chat(tools=[tool("f", strict=True)])) == []


@pytest.mark.parametrize("name", ["g", "none"])
def test_a_named_tool_is_called_once_even_if_its_name_is_that_of_a_mode(scripted, name):
    scripted.engine.say(CALL % ("f", 7))
    choice = {"type": "function", "function": {"name": name}}
    assert calls(scripted.chat(tools=[tool("f"), tool(name)], tool_choice=choice)) == [(name, {"a": 7})]


def test_required_calls_may_be_several_unless_parallel_calls_are_off(scripted):
    scripted.engine.say(CALL % ("f", 7) + "\n" + CALL % ("g", 7))
    fields = {"tools": [tool("f"), tool("g")], "tool_choice": "required"}
    assert [name for name, _ in calls(scripted.chat(**fields))] == ["f", "g"]
    assert [name for name, _ in calls(scripted.chat(**fields, parallel_tool_calls=False))] == ["f"]


def test_allowed_tools_narrow_the_offer(scripted):
    scripted.engine.say(CALL % ("f", 7))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("g")]}}
    reply = scripted.chat(tools=[tool("f"), tool("g")], tool_choice=choice, parallel_tool_calls=False)
    assert calls(reply) == [("g", {"a": 7})]
    with pytest.raises(openai.BadRequestError, match="'g', which is not in tools"):
        scripted.chat(tools=[tool("f")], tool_choice=choice)


def test_a_strict_tool_that_cannot_be_enforced_is_refused_before_a_stream_starts(scripted):
    parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        scripted.chat(tools=[tool("f", strict=True, parameters=parameters)], stream=True)
