import calendar
import datetime
import enum
import itertools
import json
import pathlib
import re
from typing import Annotated, Any, Literal

import pytest
from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, IPvAnyAddress, SecretStr, TypeAdapter

from monokernel import MonokernelError
from monokernel.loader.model import load_tokenizer
from tests.loader.oracles import shared
from tests.runtime.constraints.speakers import HERMES, Speaker, calls_of, tool

SPEAKER, PLAIN = Speaker(), Speaker("")
#: As pydantic 2.12 writes it, with a look-ahead.
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = Field(None, description="Another.", deprecated=True)


class Unit(enum.StrEnum):
    M, FT = "m", "ft"


@pytest.mark.parametrize(
    "kind",
    [
        *(Dog, Annotated[Cat | Dog, Field(discriminator="kind")], tuple[int, str], dict[str, int]),
        *(dict[Unit, bool], Unit | None, Annotated[float, Field(gt=0, le=1)], UUID4),
        *(pathlib.Path, SecretStr, bytes, IPvAnyAddress, datetime.date, Any),
    ],
    ids=lambda kind: re.sub(r"\W", "", str(kind))[-30:],
)
def test_what_pydantic_sends_is_enforced_so_that_pydantic_takes_the_answer(kind):
    adapter = TypeAdapter(kind)
    for seed in range(4):
        text = PLAIN.draw(seed, json_schema=adapter.json_schema()).text
        adapter.validate_json(text)  # It raises for a value that does not fit.


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, '[1, {"a": null}]', "[1,"),
        ({"type": "object"}, '{"a": 1, "b": 2}', '{"a":1}'),
        (TypeAdapter(AnyUrl).json_schema(), '"https://a.example/b"', '"a b"'),
        ({"properties": {"a": {}}, "type": "object"}, '{"a": 1}', '{"b": 1}'),
        ({"properties": {"a": {}}, "additionalProperties": {"type": "null"}}, '{"b": null}', '{"b": 1}'),
        ({"allOf": [{"properties": {k: {}}, "required": [k]} for k in "ab"]}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ({"properties": {"not": {"const": {"if": 1}}}}, '{"not": {"if": 1}}', '{"not": 1}'),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": False}, "[[], [[]]]", "[1]"),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"const": 1}, "c": {"not": {}}}}, "1", "2"),
        ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, "-5", "1.5"),
        (DECIMAL, "1.5", '"a"'),
        ({"type": "null", "x-guidance": {"whitespace_pattern": "x"}}, "null", "xnull"),
    ],
)
def test_a_schema_takes_its_values_and_no_others(schema, good, bad):
    assert PLAIN.allows(good, json_schema=schema) and not PLAIN.allows(bad, json_schema=schema)


@pytest.mark.parametrize(("format", "time"), [("date", ""), ("date-time", "T12:00:00Z")])
def test_a_date_is_one_that_the_calendar_has(format, time):
    for year, (month, day) in itertools.product(
        [1900, 2000, 2023, 2024], [(2, 28), (2, 29), (4, 31), (12, 31)]
    ):
        allowed = PLAIN.allows(f'"{year}-{month:02}-{day}{time}"', json_schema={"format": format})
        assert allowed == (day <= calendar.monthrange(year, month)[1])


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}}
WIDE = {"properties": dict.fromkeys(map(str, range(1000)), True)}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"json_schema": {"properties": {"a": {"uniqueItems": True}}}}, "uniqueItems at #/properties/a "),
        *(({"json_schema": {key: {}}}, f"{key} at # ") for key in ("not", "if", "contains", "propertyNames")),
        ({"json_schema": {"oneOf": [{"type": "string"}, {"minLength": 2}]}}, "oneOf. Use anyOf"),
        ({"json_schema": {"items": {"pattern": "^(?!a)"}}}, "pattern at #/items .*look-ahead"),
        ({"json_schema": {"format": "isbn"}}, "format 'isbn'"),
        ({"json_schema": {"$ref": "other.json"}}, r"\$ref 'other.json'"),
        ({"json_schema": {"items": 3}}, "#/items must be a schema"),
        ({"json_schema": {"properties": 1, "required": ["a"]}}, "properties"),
        ({"json_schema": {"type": "str"}}, "type: str"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"$ref": "#"}}, "no text satisfies it"),
        ({"json_schema": nested(51)}, "too deep: the limit is 50 levels"),
        ({"json_schema": CHAIN}, "too deep: the limit is 200 levels"),
        ({"json_schema": {"anyOf": [{}] * 10_000}}, "too large: the limit is 10,000 schemas"),
        ({"json_schema": {"properties": WIDE["properties"] | {"a": True}}}, "limit is 1,000 properties"),
        ({"json_schema": {"const": "a" * 200_000}}, "too large: the limit is 200,000 characters"),
        ({"json_schema": {"maxItems": 10**9}}, "limit is 100,000 for maxItems"),
        ({"tools": [tool(name, {"const": {name: name * 190_000}}) for name in "abc"]}, "500,000 bytes"),
        ({"regex": "(a"}, "regex cannot be enforced: unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a" * 20_001}, "limit is 20,000 characters"),
        ({"grammar": " " * 100_001}, "limit is 100,000 characters"),
        ({"grammar": 'a ::= "a"'}, "no rule named root"),
        ({"grammar": "root ::= b"}, "no rule named b"),
        ({"grammar": '\nroot ::= ("a"'}, r"line 2: expected \)"),
        ({"grammar": 'root ::= "a'}, "is not GBNF"),
        ({"grammar": "root ::= [z-a]"}, "runs backwards"),
        ({"grammar": r'root ::= "\q"'}, "no escape"),
        ({"grammar": "root ::= <nothing>"}, "no token <nothing>"),
        ({"grammar": "root ::= " + "(" * 60}, "limit is 50 levels"),
        ({"grammar": 'root ::= "a"' + "?" * 300}, "limit is 200 levels"),
        ({"grammar": "root ::= " + '"a"' * 501}, "limit is 500 items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(params, message):
    with pytest.raises(MonokernelError, match=message):
        PLAIN.start(**params)


def test_a_schema_at_the_limit_of_depth_is_served():
    assert PLAIN.allows("[" * 50 + "]" * 50, json_schema=nested(50))


@pytest.mark.parametrize("regex", [r"a+b?", r"^(a|/)*$", r"\d\w?", r"[^a]{2}", r".*?b", ""])
def test_a_regex_matches_the_whole_answer(regex):
    for text in texts("ab/1é\n", 2):
        assert PLAIN.allows(text, regex=regex) == bool(re.fullmatch(regex, text, re.ASCII)), text


def texts(letters, longest):
    return ["".join(text) for n in range(longest + 1) for text in itertools.product(letters, repeat=n)]


@pytest.mark.parametrize(
    ("grammar", "regex", "letters"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "[a-z]+s", "as"),
        ('root ::= start\nstart ::= "ab" | # Or:\n  "a" "bc" | ', "ab|abc|", "abc"),
        (r'root ::= "\u00e9" . [^\]a-]{0,1} "\x41"{ 0 }', r"é[\s\S][^\]a-]?", "é\n-"),
        ('root ::= [ab]{2,} | "c"{1,2}', "[ab]{2,}|c{1,2}", "ac"),
        ('root ::= x "s"\nx ::= "(" x ")" | [a-z]+', r"[a-z]+s|\([a-z]\)s", "(s)"),
        ('root ::= (x "\\n")+\nx ::= "(" x ")" | "a" ws\nws ::= [\\n]*', r"(a\n+)+|\(a\)\n", "(a)\n"),
    ],
)
def test_gbnf_means_what_it_does_without_a_lexer(grammar, regex, letters):
    _, matcher = PLAIN.start(grammar=grammar)
    for text in texts(letters, 4):
        copy, ids = matcher.deep_copy(), list(text.encode())
        allowed = copy.try_consume_tokens(ids) == len(ids) and copy.is_accepting()
        assert allowed == bool(re.fullmatch(regex, text)), text


def test_gbnf_can_name_tokens():
    grammar = "root ::= <[97]> !<tool_call>* <tool_call>"
    assert SPEAKER.allows("ab</tool_call><tool_call>", grammar=grammar)
    assert not SPEAKER.allows("a<tool_call><tool_call>", grammar=grammar)


@pytest.mark.parametrize("spelled", [False, True])
def test_reasoning_is_free_but_must_end_in_an_answer(spelled):
    opened = {"regex": "[0-9]", "prompt": "<think>\n", "spelled": spelled}
    assert SPEAKER.allows("Any <tool_call> é\n</think>\n\n4", **opened)
    assert not any(SPEAKER.allows(text, **opened) for text in ["4", "So</think>four", "</think>a</think>4"])


def test_reasoning_may_open_only_where_the_template_has_a_place_for_it():
    text = "<think>So</think>4"
    assert SPEAKER.allows(text, regex="4") and SPEAKER.allows("4", regex="4")
    assert not SPEAKER.allows(text, regex="4", prompt="<think>\n\n</think>\n\n")
    assert not Speaker("", SPEAKER.tokenizer).allows(text, regex="4")


@pytest.mark.parametrize(
    ("begun", "good", "bad"),
    [
        ('{\n "a":', " 1}", '{"a": 1}'),
        ("Here it is: ", '{"a": 1}', "1}"),
        ("<think>So", ' far</think>{"a": 1}', '{"a": 1}'),
        ('<think>So</think>\n\n{"a": 1}', "", "}"),
    ],
)
def test_a_continued_message_goes_on_within_the_constraint_or_starts_it(begun, good, bad):
    request = {"json_schema": {"type": "object", "required": ["a"]}, "begun": begun}
    assert SPEAKER.allows(good, **request) and not SPEAKER.allows(bad, **request)


def test_sentencepiece_adds_no_space_to_forced_text_and_loses_no_sign():
    speaker = Speaker(HERMES, load_tokenizer(shared("vocab/ggml-vocab-llama-spm.gguf")))
    value = {"a b": "x▁y é 𝄞"}
    assert json.loads(speaker.draw(0, json_schema={"const": value}, prompt="</think>").text) == value
    request = {"tools": [tool("f", {"const": value})], "choice": "f", "prompt": "</think>"}
    forced = speaker.start(**request)[1].compute_ff_tokens()
    assert b"".join(map(speaker.tokenizer.token_bytes, forced)).startswith(b'<tool_call>\n{"name": "f", ')
    assert calls_of(speaker.draw(0, **request)) == [("f", value)]
