import anthropic
import pytest

from tests.clients.jobs import (
    ANSWER,
    CALL,
    CAPITAL,
    CITY_JSON,
    PARIS,
    TIDE,
    City,
    Tide,
    holds_the_result,
    tide,
    user,
)

pytestmark = pytest.mark.slow

TOOLS = [{"name": "tide", "description": Tide.__doc__, "input_schema": Tide.model_json_schema()}]


def asking(text):
    return {"model": "local", "max_tokens": 1024, "messages": user(text)}


def test_a_message(answers):
    answers(PARIS, CITY_JSON)
    with anthropic.Anthropic() as client:
        message = client.messages.create(**asking(CAPITAL))
        assert "Paris" in message.content[0].text and message.stop_reason == "end_turn"
        assert isinstance(client.messages.parse(**asking(CAPITAL), output_format=City).parsed_output, City)


def test_a_stream_with_tools(reciter):
    reciter.recite(f"Let me look.\n{CALL}")
    with anthropic.Anthropic() as client, client.messages.stream(**asking(TIDE), tools=TOOLS) as events:
        assert "".join(events.text_stream) == "Let me look."
        message = events.get_final_message()
    use = message.content[1]
    assert (use.name, use.input, message.stop_reason) == ("tide", {"port": "Brest"}, "tool_use")


def test_a_forced_tool(answers):
    answers(CALL)
    with anthropic.Anthropic() as client:
        choice = {"type": "tool", "name": "tide"}
        (use,) = client.messages.create(**asking(TIDE), tools=TOOLS, tool_choice=choice).content
    assert use.name == "tide" and Tide.model_validate(use.input)


def test_the_tool_runner(reciter):
    reciter.recite(f"<think>\nI need the table.\n</think>\n\n{CALL}", ANSWER)
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(**asking(TIDE), tools=[anthropic.beta_tool(tide)])
        assert runner.until_done().content[0].text == ANSWER
    assert holds_the_result(reciter.prompt) and "I need the table." in reciter.prompt


def test_count_tokens(reciter):
    reciter.recite(ANSWER)
    with anthropic.Anthropic() as client:
        count = client.messages.count_tokens(model="local", messages=user(TIDE), tools=TOOLS)
        client.messages.create(**asking(TIDE), tools=TOOLS)
    assert count.input_tokens == len(reciter.fake.seen)
