import pytest

from tests.clients.jobs import ANSWER, CALL, RESULT, TIDE, tide
from tests.runtime.server.reciter import call

pytestmark = pytest.mark.slow


def test_the_steps_of_a_tool_calling_agent(reciter):
    smolagents = pytest.importorskip("smolagents")
    reciter.recite(CALL, call("final_answer", answer=ANSWER))
    agent = smolagents.ToolCallingAgent([smolagents.tool(tide)], smolagents.OpenAIModel("local"))
    assert agent.run(TIDE) == ANSWER
    assert RESULT in reciter.prompt
