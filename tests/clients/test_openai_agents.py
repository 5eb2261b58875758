import asyncio

import openai
import pytest

from tests.clients.jobs import ANSWER, CALL, CAPITAL, CITY_JSON, PARIS, TIDE, City, holds_the_result, tide
from tests.runtime.server.reciter import call

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("api", ["responses", "chat"])]


def agent(api, name="Assistant", **options):
    agents = pytest.importorskip("agents")
    if api == "chat":
        options["model"] = agents.OpenAIChatCompletionsModel("local", openai.AsyncOpenAI())
    if "tools" in options:
        options["tools"] = list(map(agents.function_tool, options["tools"]))
    return agents.Agent(name=name, instructions="Be brief.", **options)


@pytest.fixture(scope="module")
def run():
    """The package keeps one pool of connections, which needs one loop."""

    async def result(agent, text, streamed=False):
        runner = pytest.importorskip("agents").Runner
        if not streamed:
            return await runner.run(agent, text)
        running = runner.run_streamed(agent, text)
        assert [event async for event in running.stream_events()]
        return running

    with asyncio.Runner() as loop:
        yield lambda *arguments: loop.run(result(*arguments))


def test_plain(answers, run, api):
    answers(PARIS)
    assert "Paris" in run(agent(api), CAPITAL).final_output


@pytest.mark.parametrize("streamed", [False, True])
def test_tools(reciter, run, api, streamed):
    reciter.recite(f"<think>\nI need the table.\n</think>\n\n{CALL}", ANSWER)
    assert run(agent(api, tools=[tide]), TIDE, streamed).final_output == ANSWER
    assert holds_the_result(reciter.prompt)


def test_a_handoff(reciter, run, api):
    reciter.recite(call("transfer_to_pilot"), CALL, ANSWER)
    result = run(agent(api, handoffs=[agent(api, "pilot", tools=[tide])]), TIDE)
    assert (result.last_agent.name, result.final_output) == ("pilot", ANSWER)


def test_output_type(answers, run, api):
    answers(CITY_JSON)
    assert run(agent(api, output_type=City), CAPITAL).final_output.name == "Paris"
