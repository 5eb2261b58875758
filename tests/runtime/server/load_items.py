"""Requests for load.py, with their bulk in each place that Responses and Messages have for it."""

import json
from base64 import b64encode

from tests.runtime.server.harness import HELLO

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
COUNT, INPUT_TOKENS = f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"


def turns(count, text="Hi"):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count)]


def words(megabytes=12):
    return "word " * (200_000 * megabytes)


def names(count=190_000):
    return {f"x{index}": "" for index in range(count)}


def functions(count, **fields):
    return [{"type": "function", "name": f"f{index}"} | fields for index in range(count)]


def items(*earlier, **fields):
    return {"input": [*HELLO, *earlier, *HELLO], "max_output_tokens": 1} | fields


def blocks(role, *content, **fields):
    return {"messages": [*HELLO, {"role": role, "content": content}, *HELLO], "max_tokens": 1} | fields


def text(value="a b c d e"):
    return {"type": "text", "text": value}


def use(arguments):
    return {"type": "tool_use", "id": "a", "name": "f", "input": arguments}


def result(content):
    return {"type": "tool_result", "tool_use_id": "a", "content": content}


def function_call(arguments):
    return {"type": "function_call", "call_id": "a", "name": "f", "arguments": json.dumps(arguments)}


def sealed(thought):
    return {"type": "thinking", "signature": "reasoning:" + b64encode(thought.encode()).decode()}


def schema(value):
    return {"format": {"type": "json_schema", "schema": value}}


def hidden(tools):
    """A stream repeats them three times."""
    return items(tools=tools, tool_choice="none", stream=True)


SERVED = {
    "many items": (RESPONSES, 1, lambda: items(*turns(2000))),
    "many messages": (MESSAGES, 1, lambda: {"messages": turns(2001), "max_tokens": 1}),
    "empty parts": (MESSAGES, 1, lambda: blocks("user", *[text("")] * 39_000)),
    "unknown names": (MESSAGES, 1, lambda: blocks("user", text() | names(19_900))),
    "include": (RESPONSES, 1, lambda: items(include=["a"] * 390_000)),
    "many hidden tools": (RESPONSES, 1, lambda: hidden(functions(4000, description="word " * 190))),
    "hidden numbers": (RESPONSES, 1, lambda: hidden(functions(1, parameters={"enum": [1 / 7] * 190_000}))),
    "signature": (MESSAGES, 1, lambda: blocks("assistant", sealed(words(11)))),
    "count": (COUNT, 1, lambda: blocks("user", text(words(1)))),
    "input tokens": (INPUT_TOKENS, 1, lambda: items({"role": "user", "content": words(1)})),
}
REFUSED = {
    "instructions": (RESPONSES, 1, lambda: items(instructions=words())),
    "short items": (RESPONSES, 1, lambda: items(*turns(19_000, "one two three"))),
    "input parts": (RESPONSES, 1, lambda: items({"role": "user", "content": [text()] * 39_000})),
    "arguments": (RESPONSES, 1, lambda: items(function_call({"a": words()}))),
    "many arguments": (RESPONSES, 1, lambda: items(function_call({"a": [[]] * 3_000_000}))),
    "output": (RESPONSES, 1, lambda: items({"type": "function_call_output", "output": words()})),
    "functions": (RESPONSES, 1, lambda: items(tools=functions(4000, description="word " * 600))),
    "many functions": (RESPONSES, 1, lambda: items(tools=functions(39_000))),
    "allowed tools": (
        RESPONSES,
        1,
        lambda: items(tool_choice={"type": "allowed_tools", "mode": "auto", "tools": functions(95_000)}),
    ),
    "long label": (RESPONSES, 1, lambda: items(metadata={"a": words(15)})),
    "huge hidden tool": (RESPONSES, 1, lambda: hidden(functions(1, parameters={"enum": [1 / 7] * 700_000}))),
    "output format": (MESSAGES, 1, lambda: blocks("user", output_config=schema({"enum": [words()]}))),
    "many labels": (RESPONSES, 1, lambda: items(metadata=names())),
    "format": (RESPONSES, 1, lambda: items(text=schema({"enum": [words()]}))),
    "system": (MESSAGES, 1, lambda: blocks("user", system=words())),
    "short messages": (MESSAGES, 1, lambda: {"messages": turns(19_999, "one two three")}),
    "blocks": (MESSAGES, 1, lambda: blocks("user", *[text()] * 39_000)),
    "input": (MESSAGES, 1, lambda: blocks("assistant", use(names()))),
    "uses": (MESSAGES, 1, lambda: blocks("assistant", *[use({})] * 39_000)),
    "result": (MESSAGES, 1, lambda: blocks("user", result(words()))),
    "results": (MESSAGES, 1, lambda: blocks("user", *[result("one two three")] * 19_000)),
    "continued": (MESSAGES, 1, lambda: {"messages": [*HELLO, {"role": "assistant", "content": words()}]}),
    "input schema": (MESSAGES, 1, lambda: blocks("user", tools=[{"name": "f", "input_schema": names()}])),
    "stop sequences": (MESSAGES, 1, lambda: blocks("user", stop_sequences=list(names(390_000)))),
    "huge count": (COUNT, 1, lambda: blocks("user", text(words(15)))),
}
