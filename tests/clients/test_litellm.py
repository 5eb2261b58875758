import json

import pytest

from tests.clients.jobs import (
    ANSWER,
    CALL,
    CAPITAL,
    CITY_JSON,
    RESULT,
    TIDE,
    TOOLS,
    City,
    holds_the_result,
    user,
)

pytestmark = pytest.mark.slow


def complete(messages, model="openai/local", **fields):
    return pytest.importorskip("litellm").completion(model, messages, **fields).choices[0].message


@pytest.mark.parametrize("model", ["openai/local", "anthropic/local"])
def test_tools(reciter, model):
    reciter.recite(f"<think>\nI need the table.\n</think>\n\n{CALL}", ANSWER)
    asking = complete(user(TIDE), model, tools=TOOLS)
    (made,) = asking.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("tide", {"port": "Brest"})
    result = {"role": "tool", "tool_call_id": made.id, "content": RESULT}
    assert complete([*user(TIDE), asking, result], model, tools=TOOLS).content == ANSWER
    assert holds_the_result(reciter.prompt)


def test_a_schema(answers):
    answers(CITY_JSON)
    assert City.model_validate_json(complete(user(CAPITAL), response_format=City).content).name == "Paris"
