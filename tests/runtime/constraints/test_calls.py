"""Whatever a grammar lets a model write must be read as calls that fit their schemas."""

import datetime
import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from monokernel import MonokernelError
from monokernel.loader.text.vocabulary import FORMAT_TAGS, REPLY_TAGS
from monokernel.runtime.chat.parsers.families import all_families
from tests.runtime.constraints.speakers import HERMES, Speaker, byte_tokenizer, calls_of, tool


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Place(Strict):
    name: str
    near: list["Place"] = Field([], max_length=1)


class Tide(Strict):
    city: str
    unit: Literal["m", "1"]
    days: int = Field(ge=1, le=14)
    note: str | None = None
    code: str = Field("00", pattern="^[0-9]{2}$")
    day: datetime.date | None = None
    either: Literal[5] | str = 5
    places: list[Place] = []


TOOLS = [tool("tide", Tide), tool("tide_now")]
FAMILIES = {"/".join([family.name, *family.signs]): family for family in all_families()}
XML = "<tool_call> <function= <parameter= </tool_call>"
LLAMA = '<|start_header_id|> "parameters" <|python_tag|>'
HARMONY = "<|channel|>analysis<|message|> <|start|> <|end|> <|constrain|> <|call|>"


def call(name="tide", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


GOOD, BAD = call(city="Brest", unit="m", days=2), call(city="Brest", unit="m", days=20)


def check_random_calls(family, tokens, seeds):
    speaker = Speaker(" ".join(family.signs), byte_tokenizer([*REPLY_TAGS, *sorted(FORMAT_TAGS)] * tokens))
    assert speaker.format.family is family
    for seed in seeds:
        reply = speaker.draw(seed, tools=TOOLS, choice="required" if seed % 2 else "tide")
        assert reply.tool_calls and not reply.text, reply.text
        for name, arguments in calls_of(reply):
            assert Tide.model_validate_json(json.dumps(arguments)) if name == "tide" else arguments == {}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_of_random_tokens_fits_its_schema(name):
    check_random_calls(FAMILIES[name], True, range(2))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_many_forced_calls_fit_whether_the_tags_are_tokens_or_text(name, tokens):
    check_random_calls(FAMILIES[name], tokens, range(2, 22))


def test_every_familys_tags_are_shown_even_as_control_tokens():
    described = repr([(f.forms, f.think, f.answer, f.aside) for f in all_families()])
    assert set(re.findall(r"<[|｜][^<>]+[|｜]>|\[[A-Z_]+\]", described)) <= {*REPLY_TAGS, *FORMAT_TAGS}


@pytest.mark.parametrize("spelled", [False, True])
def test_under_auto_text_is_free_and_a_strict_call_is_not(spelled):
    speaker = Speaker()
    for text in ["", "No <tool", "{", "a </think> b", GOOD, f"Wait.\n{GOOD}\n{GOOD}"]:
        assert speaker.allows(text, tools=TOOLS)
    for text in [BAD, f"Wait.\n{BAD}", call("other"), f"{GOOD}\n{BAD}", "<tool_call>"]:
        assert not speaker.allows(text, tools=TOOLS, spelled=spelled)


@pytest.mark.parametrize(
    ("request_", "allowed"),
    [
        ({"choice": "required"}, [False, True, True, True]),
        ({"choice": "required", "parallel": False}, [False, True, False, True]),
        ({"choice": "tide"}, [False, True, False, False]),
        ({"parallel": False}, [True, True, False, True]),
        ({"json_schema": {"type": "array"}}, [True, True, True, True]),
        ({"json_schema": {"type": "object"}}, [False, True, True, True]),
        ({"json_schema": {"type": "array"}, "choice": "none"}, [True, False, False, False]),
    ],
)
def test_the_choice_says_how_many_calls_there_are_and_of_what(request_, allowed):
    texts, speaker = ["[1]", GOOD, f"{GOOD}\n{GOOD}", call("tide_now")], Speaker()
    assert [speaker.allows(text, tools=TOOLS, **request_) for text in texts] == allowed


def test_loose_tools_under_auto_need_no_grammar():
    assert Speaker().start(tools=[tool("tide", Tide, strict=False)])[1] is None


def test_only_a_strict_tool_is_refused_for_a_keyword():
    tags = {"type": "array", "uniqueItems": True}
    schema = {"properties": {"tags": tags, "n": {"type": "integer"}}, "required": ["n"]}
    with pytest.raises(
        MonokernelError, match="tool tag cannot be enforced: uniqueItems at #/properties/tags"
    ):
        Speaker().start(tools=[tool("tag", schema)])
    loose = {"tools": [tool("tag", schema, strict=False)], "choice": "required"}
    assert Speaker().allows(call("tag", tags=[1, 1], n=1), **loose)
    assert not Speaker().allows(call("tag", tags=[]), **loose)
    tags["items"] = {"type": "string", "pattern": "(?=a)"}
    assert Speaker().allows(call("tag", tags=["b"], n=1), **loose)


@pytest.mark.parametrize("shape", ["```json\n{}\n```", "{}", "<think>So <tool_call>{}"])
def test_a_strict_call_that_no_grammar_held_counts_only_if_it_fits(shape):
    good, bad = (shape.replace("{}", text[12:-13]) for text in (call(days=2, unit="m", city="B"), BAD))
    assert calls_of(Speaker().parse(good, tools=TOOLS)) == [("tide", {"city": "B", "unit": "m", "days": 2})]
    assert not Speaker().parse(bad, tools=TOOLS).tool_calls


def test_an_answer_to_a_schema_is_never_taken_for_a_call():
    text = '{"name": "tide_now", "arguments": {}}'
    reply = Speaker().parse(text, tools=TOOLS, json_schema={})
    assert (reply.text, reply.tool_calls) == (text, [])


def test_llama_may_answer_in_json_unless_it_starts_a_call():
    speaker, head = Speaker(LLAMA), '{"name": "tide_now", "parameters": '
    for request in ({}, {"json_schema": {"properties": {"name": {"type": "string"}, "age": {}}}}):
        texts = ['{"name": "Ada"}', '{"name": "tide_now"}', head + "{}}", f"<|python_tag|>{head}{{}}}}"]
        assert all(speaker.allows(text, tools=TOOLS, **request) for text in texts)
        assert not speaker.allows(head + '{"a": 1}}', tools=TOOLS, **request)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "\n  indented\n\n", "  indented\n"),
        ({"type": "integer"}, "\n12\n", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "Brest", "Brest"),
    ],
)
def test_the_schema_types_a_value_between_tags(schema, text, value):
    tools = [tool("f", {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}, strict=False)]
    reply = f"<tool_call><function=f><parameter=a>{text}</parameter></function></tool_call>"
    for template in (XML, HERMES):
        assert calls_of(Speaker(template).parse(reply, tools=tools)) == [("f", {"a": value})]


def test_json_between_tags_may_hold_the_closing_tag():
    request = {"tools": [tool("f", {"properties": {"a": {"type": "array"}}})]}
    value = json.dumps(['"</parameter>'])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert Speaker(XML).allows(text, **request)
    assert calls_of(Speaker(XML).parse(text, **request)) == [("f", {"a": ['"</parameter>']})]


def test_a_format_of_pairs_refuses_what_it_cannot_hold_to():
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    with pytest.raises(MonokernelError, match="anyOf at its top"):
        Speaker(XML).start(tools=[tool("f", either)])


def test_a_tools_name_may_have_any_signs():
    reply = Speaker("[TOOL_CALLS] [ARGS]").draw(0, tools=[tool("sea:tide now")], choice="sea:tide now")
    assert calls_of(reply) == [("sea:tide now", {})]


def test_harmonys_messages_are_sorted_by_their_channels():
    speaker = Speaker(HARMONY, byte_tokenizer(re.findall(r"<\S+?>", HARMONY)))
    thought = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"
    aside = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    now = "<|channel|>commentary to=functions.tide_now <|constrain|>json<|message|>{}"
    for text, expected in [
        (f"{thought}<|channel|>final<|message|>Low.", ("So.", "Low.", [])),
        (thought + aside + now, ("So.", "Wait.", [("tide_now", {})])),
    ]:
        reply = speaker.parse(text, tools=TOOLS)
        assert (reply.reasoning, reply.text, calls_of(reply)) == expected
        assert speaker.allows(text, tools=TOOLS)
    assert not speaker.allows(thought + now.replace("{}", '{"a": 1}'), tools=TOOLS)


def test_harmony_may_reason_before_a_constrained_answer_though_its_prompt_ends_as_reasoning_does():
    speaker = Speaker(HARMONY)
    request = {"regex": "4", "prompt": "Sum?<|end|><|start|>assistant"}
    text = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>4<|end|>"
    reply = speaker.parse(text, **request)
    assert speaker.allows(text, **request) and (reply.reasoning, reply.text) == ("So.", "4")


def test_phi_4_mini_calls_between_its_own_tokens():
    speaker = Speaker("<|tool|> <|/tool|>", byte_tokenizer(["<|tool_call|>", "<|/tool_call|>"]))
    text = '<|tool_call|>[{"name": "tide_now", "arguments": {}}]<|/tool_call|>'
    reply = speaker.parse(text, tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("tide_now", {})])
    assert speaker.allows(text, tools=TOOLS, choice="required")


def test_all_of_a_named_call_is_forced_up_to_its_first_value():
    speaker = Speaker('<tool_call> "arguments"')
    forced = speaker.start(tools=TOOLS, choice="tide")[1].compute_ff_tokens()
    assert speaker.tokenizer.decode(forced) == '<tool_call>\n{"name": "tide", "arguments": {"city": "'
