import pytest

from tests.clients.jobs import (
    ANSWER,
    CALL,
    CAPITAL,
    CITY_JSON,
    PARIS,
    TIDE,
    City,
    holds_the_result,
    tide,
    user,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"]),
]


def model(options):
    return pytest.importorskip("langchain_openai").ChatOpenAI(model="local", **options)


def test_a_stream(answers, options):
    answers(PARIS)
    assert "Paris" in "".join(chunk.text for chunk in model(options).stream(CAPITAL))


def test_bind_tools(reciter, options):
    reciter.recite(f"<think>\nI need the table.\n</think>\n\n{CALL}", ANSWER)
    tool = pytest.importorskip("langchain_core.tools").tool(tide)
    bound = model(options).bind_tools([tool])
    asking = bound.invoke(TIDE)
    (made,) = asking.tool_calls
    assert bound.invoke([*user(TIDE), asking, tool.invoke(made)]).text == ANSWER
    assert holds_the_result(reciter.prompt)


def test_with_structured_output(answers, options):
    answers(CITY_JSON)
    assert model(options).with_structured_output(City).invoke(CAPITAL).name == "Paris"
