import asyncio

import pytest

from tests.clients.jobs import ANSWER, CALL, CAPITAL, CITY_JSON, PARIS, TIDE, City, holds_the_result, tide
from tests.runtime.server.reciter import call

pytestmark = pytest.mark.slow

CHAT = "openai-chat:local"
EACH_API = pytest.mark.parametrize("model", [CHAT, "openai-responses:local", "anthropic:local"])


def run(model, text, **options):
    agent = pytest.importorskip("pydantic_ai").Agent(model, **options)
    return asyncio.run(agent.run(text)).output


@EACH_API
def test_plain(answers, model):
    answers(PARIS)
    assert "Paris" in run(model, CAPITAL)


@EACH_API
def test_tools(reciter, model):
    reciter.recite(f"<think>\nI need the table.\n</think>\n\n{CALL}", ANSWER)
    assert run(model, TIDE, tools=[tide]) == ANSWER
    assert holds_the_result(reciter.prompt)


@EACH_API
def test_output_type(answers, model):
    answers(call("final_result", name="Paris", coastal=False))
    assert isinstance(run(model, CAPITAL, output_type=City), City)


@pytest.mark.parametrize("model", [CHAT, "openai-responses:local"])
def test_native_output(answers, model):
    answers(CITY_JSON)
    assert (
        run(model, CAPITAL, output_type=pytest.importorskip("pydantic_ai").NativeOutput(City)).name == "Paris"
    )
