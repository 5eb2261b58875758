import json

import openai
import pytest

from tests.clients.jobs import (
    ANSWER,
    CALL,
    CAPITAL,
    CITY_JSON,
    FUNCTION,
    PARIS,
    RESULT,
    TIDE,
    TOOLS,
    City,
    Tide,
    holds_the_result,
    user,
)
from tests.runtime.server.reciter import call

pytestmark = pytest.mark.slow


def chat(messages, method="create", **fields):
    with openai.OpenAI() as client:
        return getattr(client.chat.completions, method)(model="local", messages=messages, **fields).choices[0]


def test_chat(answers):
    answers(PARIS)
    choice = chat(user(CAPITAL))
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


def test_a_stream(answers):
    answers(PARIS)
    with openai.OpenAI() as client:
        events = list(client.chat.completions.create(model="local", messages=user(CAPITAL), stream=True))
    assert "Paris" in "".join(event.choices[0].delta.content or "" for event in events)
    assert events[-1].choices[0].finish_reason == "stop"


def test_tools_on_auto(reciter):
    reciter.recite(CALL)
    choice = chat(user(TIDE), tools=TOOLS)
    (made,) = choice.message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("tide", {"port": "Brest"})
    assert choice.finish_reason == "tool_calls"


def test_a_required_tool(answers):
    answers(CALL)
    choice = chat(user(TIDE), tools=TOOLS, tool_choice="required")
    assert choice.message.tool_calls and not choice.message.content
    for made in choice.message.tool_calls:
        assert made.function.name == "tide" and Tide.model_validate_json(made.function.arguments)


def test_a_tool_by_name(answers):
    answers(call("city", name="Paris", coastal=False))
    tools = [
        *TOOLS,
        {"type": "function", "function": {"name": "city", "parameters": City.model_json_schema()}},
    ]
    choice = chat(user(TIDE), tools=tools, tool_choice={"type": "function", "function": {"name": "city"}})
    (made,) = choice.message.tool_calls
    assert made.function.name == "city" and City.model_validate_json(made.function.arguments)


def test_a_tools_result(reciter):
    reciter.recite(CALL, ANSWER)
    asking = chat(user(TIDE), tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": asking.tool_calls[0].id, "content": RESULT}
    assert chat([*user(TIDE), asking, result], tools=TOOLS).message.content == ANSWER
    assert holds_the_result(reciter.prompt)


def test_pydantic_function_tool(reciter):
    reciter.recite(CALL, ANSWER)
    tools = [openai.pydantic_function_tool(Tide, name="tide")]
    asking = chat(user(TIDE), "parse", tools=tools).message
    assert asking.tool_calls[0].function.parsed_arguments == Tide(port="Brest")
    result = {"role": "tool", "tool_call_id": asking.tool_calls[0].id, "content": RESULT}
    assert chat([*user(TIDE), asking, result], "parse", tools=tools).message.content == ANSWER
    assert holds_the_result(reciter.prompt)


def test_json_object(answers):
    answers(CITY_JSON)
    choice = chat(user(f"{CAPITAL} Use JSON."), response_format={"type": "json_object"})
    assert isinstance(json.loads(choice.message.content), dict)


def test_parse(answers):
    answers(CITY_JSON)
    assert chat(user(CAPITAL), "parse", response_format=City).message.parsed.name == "Paris"


def test_reasoning_effort(reciter):
    reciter.recite(f"<think>\nEasy.\n</think>\n\n{PARIS}")
    message = chat(user(CAPITAL), reasoning_effort="low").message
    assert (message.reasoning_content, message.content) == ("Easy.", PARIS)


def test_responses(answers):
    answers(PARIS, CITY_JSON)
    with openai.OpenAI() as client:
        assert "Paris" in client.responses.create(model="local", input=CAPITAL).output_text
        parsed = client.responses.parse(model="local", input=CAPITAL, text_format=City).output_parsed
    assert parsed.name == "Paris"


def test_a_forced_call_in_responses(answers):
    answers(CALL)
    with openai.OpenAI() as client:
        tools, choice = [{"type": "function"} | FUNCTION], {"type": "function", "name": "tide"}
        (made,) = client.responses.create(model="local", input=TIDE, tools=tools, tool_choice=choice).output
    assert made.name == "tide" and Tide.model_validate_json(made.arguments)


def test_responses_streamed(answers):
    answers(PARIS)
    with openai.OpenAI() as client, client.responses.stream(model="local", input=CAPITAL) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert "Paris" in text and events.get_final_response().output_text == text
