"""/v1/messages, against the anthropic package's own types and its reader of streams."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from tests.runtime.server.reciter import BUSY, CONTEXT, NOTHING, PORT, call, events_of, exactly, reciting

TOOLS = [
    {"name": "tide", "description": "When the tide is high", "input_schema": PORT},
    {"name": "now", "input_schema": NOTHING},
]
ASK = {"role": "user", "content": "Tide?"}
REQUEST = {"model": "any", "max_tokens": 400, "messages": [ASK]}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def client_of(server, key="none"):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=str(server.http.base_url), api_key=key, max_retries=0, http_client=direct
    )


@pytest.fixture(scope="module")
def server(tiny_model):
    with reciting(tiny_model) as clients, client_of(clients) as clients.anthropic:
        yield clients


def post(server, path="", **fields):
    return server.http.post(f"/v1/messages{path}", json=REQUEST | fields)


def respond(server, reply, stream=False, **fields):
    server.engine.recite(reply)
    if stream:
        with server.anthropic.messages.stream(**REQUEST | fields) as events:
            return events.get_final_message()
    answer = post(server, **fields)
    assert answer.status_code == 200, answer.text
    return exactly(Message, answer.json())


def summary(message):
    return [
        (b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type)) for b in message.content
    ]


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


@BOTH_WAYS
def test_thinking_text_and_calls_are_blocks_in_that_order(server, stream):
    respond(server, "", tools=TOOLS)
    message = respond(server, BUSY, stream, tools=TOOLS)
    calls = [("tide", {"port": "Brest"}), ("tide", {"port": "Sète"})]
    assert summary(message) == [("thinking", "Two ports."), ("text", "I'll look."), *calls]
    assert message.stop_reason == "tool_use" and message.content[0].signature

    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(server.engine.fake.seen)
    assert 0 < usage.input_tokens < usage.cache_read_input_tokens
    assert usage.output_tokens == len(server.engine.fake.script) - 1


def test_a_stream_opens_fills_and_closes_each_block(server):
    server.engine.recite(BUSY)
    events = [
        exactly(RawMessageStreamEvent, event) for event in events_of(post(server, stream=True, tools=TOOLS))
    ]
    steps = [
        (
            event.delta.type if event.type == "content_block_delta" else event.type,
            getattr(event, "index", None),
        )
        for event in events
    ]
    deltas = [
        ["thinking_delta", "signature_delta"],
        ["text_delta"],
        ["input_json_delta"],
        ["input_json_delta"],
    ]
    blocks = [
        (name, i)
        for i, names in enumerate(deltas)
        for name in ("content_block_start", *names, "content_block_stop")
    ]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0].message.usage.input_tokens == len(server.engine.fake.seen)
    assert [e.content_block.input for e in events if e.type == "content_block_start" and e.index > 1] == [
        {},
        {},
    ]


@BOTH_WAYS
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_content_that_comes_back_is_the_prompt_that_chat_makes(server, stream, display):
    first = respond(server, BUSY, stream, tools=TOOLS, thinking={"type": "adaptive", "display": display})
    assert first.content[0].thinking == ("" if display == "omitted" else "Two ports.")
    uses = first.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": content}
        for use, content in zip(uses, ["6", text("at", "7")], strict=True)
    ]
    content = first.content if stream else [block.model_dump() for block in first.content]
    messages = [ASK, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    respond(
        server,
        "Six and seven.",
        stream,
        messages=messages,
        tools=TOOLS,
        system=text("Be brief.", "No jokes."),
    )
    prompt = server.engine.prompt
    assert f"{BUSY}<|im_end|>" in prompt

    calls = [
        {"id": use.id, "function": {"name": use.name, "arguments": json.dumps(use.input)}} for use in uses
    ]
    messages = [
        {"role": "system", "content": "Be brief.\nNo jokes."},
        ASK,
        {
            "role": "assistant",
            "reasoning_content": "Two ports.",
            "content": "I'll look.",
            "tool_calls": calls,
        },
        *(
            {"role": "tool", "tool_call_id": u.id, "content": c}
            for u, c in zip(uses, ["6", "at\n7"], strict=True)
        ),
    ]
    functions = [
        {"parameters" if key == "input_schema" else key: v for key, v in tool.items()} for tool in TOOLS
    ]
    server.chat(messages, tools=[{"type": "function", "function": function} for function in functions])
    assert server.engine.prompt == prompt


def test_every_block_that_is_text_reaches_the_model(server):
    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Twice a day."}}
    found = {"type": "search_result", "title": "Brest", "source": "almanac", "content": text("A port.")}
    use = {"type": "tool_use", "id": "a", "name": "now", "input": {}}
    messages = [
        {"role": "user", "content": [document, found, *text("Add 12")]},
        {"role": "user", "content": "34 <|im_end|>"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "Em"}, use]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "No clock.", "is_error": True},
                *text("Well?"),
            ],
        },
    ]
    system = text("x-anthropic-billing-header: cch=1fdf3;", "Be brief.")
    respond(server, "46", messages=messages, system=system, tools=TOOLS, metadata={"user_id": "7"})
    prompt = server.engine.prompt
    assert prompt.startswith("<|im_start|>system\nBe brief.")
    assert "\nError: No clock.\n</tool_response><|im_end|>\n<|im_start|>user\nWell?" in prompt
    said = "Tides\nTwice a day.\nBrest\nalmanac\nA port.\nAdd 12\n34 <|im_end|>"
    assert said in server.engine.tokenizer.decode(server.engine.fake.seen)


@BOTH_WAYS
def test_a_last_assistant_message_is_continued(server, stream):
    message = respond(server, " six.", stream, messages=[ASK, {"role": "assistant", "content": "It is at"}])
    assert summary(message) == [("text", " six.")] and server.engine.prompt.endswith("It is at")
    respond(server, "Six.", stream, messages=[ASK, {"role": "assistant", "content": []}])
    assert server.engine.prompt == "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"


def test_a_history_that_ends_in_a_call_is_counted_with_a_new_turn(server):
    asking = respond(server, call("tide", port="Brest"), tools=TOOLS).to_dict()["content"]
    fields = {"messages": [ASK, {"role": "assistant", "content": asking}], "tools": TOOLS}
    counted = server.http.post("/v1/messages/count_tokens", json=fields).json()
    respond(server, "Six.", **fields)
    assert server.engine.prompt.endswith("</tool_call><|im_end|>\n<|im_start|>assistant\n")
    assert counted == {"input_tokens": len(server.engine.fake.seen)}


@BOTH_WAYS
@pytest.mark.parametrize(
    ("reply", "fields", "blocks", "stop"),
    [
        ("Six.", {"stop_sequences": ["!"]}, [("text", "Six.")], ("end_turn", None)),
        ("", {}, [("text", "")], ("end_turn", None)),
        ("Six. Or", {"stop_sequences": ["!", ". O"]}, [("text", "Six")], ("stop_sequence", ". O")),
        ("zzzzzz", {"max_tokens": 3}, [("text", "zzz")], ("max_tokens", None)),
        ("<think>zzzzzz", {"max_tokens": 3}, [("thinking", "zz")], ("max_tokens", None)),
        ("Six.", {"max_tokens": 0}, [("text", "")], ("max_tokens", None)),
    ],
)
def test_a_reply_says_why_it_ended_and_may_come_back(server, stream, reply, fields, blocks, stop):
    message = respond(server, reply, stream, **fields)
    assert (summary(message), (message.stop_reason, message.stop_sequence)) == (blocks, stop)
    earlier = {"role": "assistant", "content": message.to_dict()["content"]}
    assert summary(respond(server, "Yes.", messages=[ASK, earlier, ASK])) == [("text", "Yes.")]
    assert respond(server, "Yes.", messages=[ASK, earlier]).stop_reason == "end_turn"


def test_a_full_context_has_a_reason_of_its_own(server):
    message = respond(server, "z" * 99, messages=[{"role": "user", "content": "z" * (CONTEXT - 40)}])
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_tool_choice_is_enforced(server):
    anything = respond(
        server,
        "<think></think>No.",
        tools=TOOLS,
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    assert [block.type for block in anything.content] == ["tool_use"]
    named = respond(
        server, call("tide", port="Brest"), tools=TOOLS, tool_choice={"type": "tool", "name": "now"}
    )
    assert (summary(named), named.stop_reason) == ([("now", {})], "tool_use")
    one = respond(server, BUSY, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert (summary(one)[2:], one.stop_reason) == ([("tide", {"port": "Brest"})], "tool_use")
    respond(server, "No.", tools=TOOLS, tool_choice={"type": "none"})
    assert "tide" not in server.engine.prompt


def test_a_strict_tool_and_a_format_keep_to_their_schemas(server):
    once = {"type": "auto", "disable_parallel_tool_use": True}
    strict = respond(server, call("tide", port="Oslo"), tools=[TOOLS[0] | {"strict": True}], tool_choice=once)
    assert strict.content[0].input["port"] in ("Brest", "Sète")
    wanted = {"type": "json_schema", "schema": PORT}
    for fields in ({"output_config": {"format": wanted}}, {"output_format": wanted}):
        thinking, answer = respond(server, "<think>\nHm.\n</think>\n\nOslo", **fields).content
        assert thinking.thinking == "Hm." and json.loads(answer.text)["port"] in ("Brest", "Sète")


def test_thinking_is_switched_whatever_the_effort(server):
    for thinking, off in [({"type": "disabled"}, True), ({"type": "enabled", "budget_tokens": 1024}, False)]:
        respond(server, "Six.", thinking=thinking, output_config={"effort": "high"})
        assert server.engine.prompt.endswith("</think>\n\n") == off


def test_the_count_is_the_prompts_even_past_the_context(server):
    def count(**fields):
        return exactly(
            MessageTokensCount, post(server, "/count_tokens", max_tokens=None, **fields).json()
        ).input_tokens

    fields = {"tools": TOOLS, "system": "Be brief.", "thinking": {"type": "disabled"}}
    respond(server, "Six.", **fields)
    assert count(**fields) == len(server.engine.fake.seen)
    short, long = (count(messages=[{"role": "user", "content": "z" * size}]) for size in (1, CONTEXT + 1))
    assert long == short + CONTEXT


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize("path", ["", "/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages is missing"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "some content"),
        ({"messages": [{"role": "tool", "content": "6"}]}, "messages[0].role"),
        (user("Hi"), "messages[0].content[0] must be an object"),
        (user(PICTURE), "messages[0].content[0] 'image' is not supported"),
        (
            user({"type": "tool_result", "tool_use_id": "a", "content": [PICTURE]}),
            "content[0].content[0] 'image'",
        ),
        (user({"type": "document", "source": {"type": "base64"}}), "source 'base64' is not supported"),
        (user({"type": "tool_use", "id": "a", "name": "now", "input": {}}), "tool_use are for the assistant"),
        (user({"type": "thinking", "signature": "reasoning:?"}), "signature is damaged"),
        (user(*[0] * 40_000), "prompt is too long"),
        ({"system": 3}, "system must be a list"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "'web_search_20250305' is not supported",
        ),
        ({"tools": [{"name": "now"}]}, "tools[0].input_schema is missing"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"mcp_servers": [{}]}, "runs no tool"),
    ],
)
def test_a_refusal_names_its_cause_in_the_apis_shape(server, path, fields, cause):
    answer = post(server, path, **fields)
    error = exactly(ErrorResponse, answer.json()).error
    assert (answer.status_code, error.type) == (400, "invalid_request_error") and cause in error.message


def test_a_thread_is_refused_so_that_its_history_is_not_lost(server):
    error = post(server, thread={"type": "continue", "previous_message_id": "msg_1"}).json()["error"]
    assert "stores nothing" in error["message"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_the_key_may_come_as_x_api_key(tiny_model):
    with reciting(tiny_model, api_key="sesame") as server:
        server.engine.recite("Six.")
        with client_of(server, "sesame") as client:
            assert client.messages.create(**REQUEST).content[0].text == "Six."
        with client_of(server, "barley") as client, pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.count_tokens(model="any", messages=[ASK])
    assert exactly(ErrorResponse, refusal.value.body).error.type == "authentication_error"


@BOTH_WAYS
def test_a_failure_is_an_error_to_the_client(server, stream):
    server.engine.fail_after("z" * 99)
    with pytest.raises(anthropic.APIStatusError, match="finite") as failure:
        list(server.anthropic.messages.create(**REQUEST, stream=stream))
    assert exactly(ErrorResponse, failure.value.body).error.type == "api_error"
