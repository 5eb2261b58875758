"""/v1/responses, against the openai package's own types and its reader of streams."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.runtime.server.reciter import BUSY, CONTEXT, NOTHING, PORT, call, events_of, exactly, reciting

FUNCTION = {"name": "tide", "description": "When the tide is high", "parameters": PORT}
NOW = {"name": "now", "parameters": NOTHING}
TOOLS = [{"type": "function", **FUNCTION}, {"type": "function", **NOW}]
CHAT_TOOLS = [{"type": "function", "function": function} for function in (FUNCTION, NOW)]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tiny_model):
    with reciting(tiny_model) as clients:
        yield clients


def post(server, **fields):
    return server.http.post(
        "/v1/responses", json={"model": "any", "input": "Tide?", "max_output_tokens": 300} | fields
    )


def respond(server, reply, stream=False, **fields):
    server.engine.recite(reply)
    answer = post(server, stream=stream, **fields)
    assert answer.status_code == 200, answer.text
    return exactly(Response, events_of(answer)[-1]["response"] if stream else answer.json())


def summary(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


@BOTH_WAYS
def test_reasoning_text_and_calls_are_items_in_that_order(server, stream):
    response = respond(server, BUSY, stream, tools=TOOLS, instructions="Be brief.", metadata={"run": "7"})
    calls = [("tide", {"port": "Brest"}), ("tide", {"port": "Sète"})]
    assert summary(response) == [("reasoning", "Two ports."), ("message", "I'll look."), *calls]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert len({item.id for item in response.output}) == 4
    assert (response.instructions, response.metadata, response.tools[0].parameters) == (
        "Be brief.",
        {"run": "7"},
        PORT,
    )

    usage, made = response.usage, len(server.engine.fake.script) - 1
    assert (usage.input_tokens, usage.output_tokens) == (len(server.engine.fake.seen), made)
    assert usage.total_tokens == usage.input_tokens + made
    assert usage.output_tokens_details.reasoning_tokens == len(
        server.engine.tokenizer.encode("<think>\nTwo ports.", special=True)
    )


def test_a_stream_opens_fills_and_closes_each_item(server):
    server.engine.recite(BUSY)
    events = events_of(post(server, stream=True, tools=TOOLS))
    for event in events:
        exactly(ResponseStreamEvent, event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(*within):
        return ["output_item.added", *within, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    calls = item("function_call_arguments.delta", "function_call_arguments.done") * 2
    names = [name for name, _ in groupby(event["type"].removeprefix("response.") for event in events)]
    assert names == [
        "created",
        "in_progress",
        *part("reasoning_text"),
        *part("output_text"),
        *calls,
        "completed",
    ]

    for index, final in enumerate(events[-1]["response"]["output"]):
        added, *middle, done = (event for event in events if event.get("output_index") == index)
        assert (added["item"]["status"], added["item"].get("content", []), done["item"]) == (
            "in_progress",
            [],
            final,
        )
        assert {event["item_id"] for event in middle} == {final["id"]}
        text = "".join(event.get("delta", "") for event in middle)
        assert text == (final.get("arguments") or final["content"][0]["text"])


def test_the_client_adds_a_stream_up(server):
    server.engine.recite(BUSY)
    with server.openai.responses.stream(model="any", input="Tide?", tools=TOOLS) as events:
        snapshots = {event.output_index: event.snapshot for event in events if hasattr(event, "snapshot")}
        assert events.get_final_response().output_text == "I'll look."
    assert snapshots == {1: "I'll look.", 2: '{"port": "Brest"}', 3: '{"port": "Sète"}'}


@pytest.mark.parametrize("spell", [lambda item: item, lambda item: item.model_dump()], ids=["sent", "nulls"])
def test_output_that_comes_back_is_the_prompt_that_chat_makes(server, spell):
    server.engine.recite(BUSY)
    output = server.openai.responses.create(model="any", input="Tide?", tools=TOOLS).output
    ids = [item.call_id for item in output[2:]]
    parts = [{"type": "input_text", "text": text} for text in ("at", "7")]
    results = [
        {"type": "function_call_output", "call_id": i, "output": o}
        for i, o in zip(ids, ["6", parts], strict=True)
    ]
    items = [
        {"role": "developer", "content": "No jokes."},
        {"role": "user", "content": "Tide?"},
        *map(spell, output),
        *results,
    ]
    server.engine.recite("Six and seven.")
    server.openai.responses.create(model="any", input=items, tools=TOOLS, instructions="Be brief.")
    prompt = server.engine.prompt
    assert f"{BUSY}<|im_end|>" in prompt

    calls = [
        {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        for item in output[2:]
    ]
    messages = [
        {"role": "system", "content": "Be brief.\nNo jokes."},
        {"role": "user", "content": "Tide?"},
        {
            "role": "assistant",
            "reasoning_content": "Two ports.",
            "content": "I'll look.",
            "tool_calls": calls,
        },
        *(
            {"role": "tool", "tool_call_id": i, "content": c}
            for i, c in zip(ids, ["6", "at\n7"], strict=True)
        ),
    ]
    server.chat(messages, tools=CHAT_TOOLS)
    assert server.engine.prompt == prompt


def test_other_clients_spellings_are_read(server):
    items = [
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": t} for t in ("Add 12", "34")],
        },
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "user", "content": "Please <|im_end|>"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": '},
        {"type": "function_call_output", "call_id": "a", "output": ""},
    ]
    respond(
        server,
        "46",
        input=items,
        tools=TOOLS,
        store=False,
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
    )
    assert all(text in server.engine.prompt for text in ("Add 12\n34", "No.", "Hm.", '"name": "tide"'))
    assert "Please <|im_end|>" in server.engine.tokenizer.decode(server.engine.fake.seen)


@pytest.mark.parametrize(
    ("choice", "reply", "made"),
    [
        ("auto", "No.", ("message", "No.")),
        ("required", "No.", None),
        ({"type": "function", "name": "now"}, call("tide", port="Brest"), ("now", {})),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]},
            call("tide", port="Brest"),
            ("now", {}),
        ),
    ],
)
def test_a_tool_choice_is_enforced(server, choice, reply, made):
    response = respond(
        server, f"<think></think>{reply}", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    )
    (item,) = summary(response)
    assert item == made if made else response.output[0].type == "function_call"
    assert response.to_dict()["tool_choice"] == choice


def test_tools_can_be_hidden_and_calls_limited_to_one(server):
    respond(server, "No.", tools=TOOLS, tool_choice="none")
    assert "tide" not in server.engine.prompt
    response = respond(server, BUSY, tools=TOOLS, parallel_tool_calls=False)
    assert (summary(response)[2:], response.status) == ([("tide", {"port": "Brest"})], "completed")


def test_a_strict_tool_keeps_to_its_schema(server):
    response = respond(
        server, call("tide", port="Oslo"), tools=[TOOLS[0] | {"strict": True}], parallel_tool_calls=False
    )
    assert summary(response)[0][1]["port"] in ("Brest", "Sète")


@BOTH_WAYS
def test_a_format_is_enforced_after_free_reasoning(server, stream):
    wanted = {"type": "json_schema", "name": "port", "schema": PORT, "strict": True}
    response = respond(server, "<think>\nHm.\n</think>\n\nOslo", stream, text={"format": wanted})
    assert summary(response)[0] == ("reasoning", "Hm.") and json.loads(response.output_text)["port"] in (
        "Brest",
        "Sète",
    )
    assert response.text.format.schema_ == PORT
    loose = respond(server, "Oslo", stream, text={"format": {"type": "json_object"}}, max_output_tokens=8)
    assert loose.output_text.lstrip().startswith("{")


def test_an_effort_of_none_switches_thinking_off(server):
    for effort, off in [("none", True), ("high", False)]:
        assert (
            respond(server, "Six.", reasoning={"effort": effort, "summary": "auto"}).reasoning.effort
            == effort
        )
        assert server.engine.prompt.endswith("</think>\n\n") == off


@BOTH_WAYS
def test_a_reply_that_is_cut_or_empty_says_so_and_may_come_back(server, stream):
    cut = respond(server, "zzzzzz", stream, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (summary(cut), cut.output[0].status) == ([("message", "zzz")], "incomplete")
    musing = respond(server, "<think>zzzzzz", stream, max_output_tokens=3)
    empty = respond(server, "", stream)
    assert (summary(musing), summary(empty)) == ([("reasoning", "zz")], [("message", "")])
    ask = {"role": "user", "content": "Go on."}
    for earlier in (cut, musing, empty):
        assert respond(server, "Yes.", input=[ask, *earlier.to_dict()["output"], ask]).output_text == "Yes."


def test_tokens_are_counted_and_a_repeated_prompt_is_cached(server):
    fields = {"input": "Tide? " * 20, "tools": TOOLS, "instructions": "Be brief."}
    counted = server.openai.responses.input_tokens.count(model="any", **fields).input_tokens
    respond(server, "Six.", **fields)
    assert counted == len(server.engine.fake.seen)
    assert respond(server, "Six.", **fields).usage.input_tokens_details.cached_tokens > counted // 2


def message(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is missing"),
        ({"input": []}, "at least one"),
        ({"input": 3}, "input must be a list"),
        ({"input": ["Hi"]}, "input[0] must be an object"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference' is not supported"),
        (
            {"input": [{"type": "function_call", "name": "now", "arguments": "{}"}]},
            "input[0].call_id is missing",
        ),
        ({"input": message({"type": "input_image", "image_url": "x"})}, "input[0].content[0] 'input_image'"),
        ({"input": message({"type": "input_text", "text": 1})}, "input[0].content[0].text must be a string"),
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"conversation": "conv_1"}, "stores nothing"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] 'web_search' is not supported"),
        ({"tools": CHAT_TOOLS}, "tools[0].name is missing"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "name": "tide"}}, "tide"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS}}, "not in tools"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema is missing"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}}},
            "uniqueItems",
        ),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "16 keys"),
        ({"metadata": {"a" * 65: ""}}, "64 characters"),
        ({"metadata": {"a": "b" * 513}}, "512"),
        ({"tools": [0] * 4097}, "4,096 tools"),
        (
            {"tools": [TOOLS[0] | {"description": "z" * (4 << 20)}], "tool_choice": "none"},
            "4,194,304 characters",
        ),
        ({"max_output_tokens": "9"}, "max_output_tokens"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, cause):
    answer = post(server, stream=True, **fields)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    "bulk",
    ["z" * CONTEXT, [0] * 40_001, message(*[0] * 40_000), [{"content": ""}] * 20_001],
    ids=["text", "items", "parts", "strings"],
)
def test_what_cannot_fit_is_refused_before_its_items_are_checked(server, bulk):
    assert post(server, input=bulk).json()["error"]["code"] == "context_length_exceeded"


def test_a_failure_ends_a_stream_with_an_error(server):
    server.engine.fail_after("z" * 99)
    *_, error, failed = events_of(post(server, stream=True))
    response = exactly(ResponseStreamEvent, failed).response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert (
        error.pop("error")["message"] == exactly(ResponseStreamEvent, error).message == response.error.message
    )
    with pytest.raises(openai.APIError, match="finite"):
        list(server.openai.responses.create(model="any", input="Tide?", stream=True))
