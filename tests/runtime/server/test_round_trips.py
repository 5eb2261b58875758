"""What each API returns is accepted when it comes back, under every published template."""

import pytest
from openai.types.chat import ChatCompletion

from monokernel import SamplingParams
from tests.loader.text.test_published_templates import NO_TOOLS, PATHS, TIDE, TOOLS, engine_with
from tests.runtime.server.harness import on_a_thread
from tests.runtime.server.reciter import call

pytestmark = pytest.mark.slow

ASK = {"role": "user", "content": "When is high water?"}


class Chat:
    path, history, limit = "/v1/chat/completions", "messages", "max_tokens"
    tool = TOOLS[0]

    def returned(reply):
        return [reply["choices"][0]["message"]]

    def results(reply):
        calls = reply["choices"][0]["message"].get("tool_calls", ())
        return [{"role": "tool", "tool_call_id": c["id"], "content": f"0{i}:10"} for i, c in enumerate(calls)]


class DumpedChat(Chat):
    """As the client's `model_dump` spells a message, with a null for each absent field."""

    def returned(reply):
        return [ChatCompletion.model_validate(reply).choices[0].message.model_dump()]


class Responses:
    path, history, limit = "/v1/responses", "input", "max_output_tokens"
    tool = {"type": "function"} | TIDE

    def returned(reply):
        return reply["output"]

    def results(reply):
        calls = (item for item in reply["output"] if item["type"] == "function_call")
        return [
            {"type": "function_call_output", "call_id": c["call_id"], "output": f"0{i}:10"}
            for i, c in enumerate(calls)
        ]


class Messages:
    path, history, limit = "/v1/messages", "messages", "max_tokens"
    tool = {"input_schema": TIDE["parameters"]} | {key: TIDE[key] for key in ("name", "description")}

    def returned(reply):
        return [{"role": reply["role"], "content": reply["content"]}]

    def results(reply):
        uses = (block for block in reply["content"] if block["type"] == "tool_use")
        blocks = [
            {"type": "tool_result", "tool_use_id": u["id"], "content": f"0{i}:10"} for i, u in enumerate(uses)
        ]
        return [{"role": "user", "content": blocks}]


@pytest.fixture(scope="module", params=PATHS, ids=lambda path: path and path.stem)
def server(request, tmp_path_factory):
    if request.param is None:
        pytest.skip("Set MONOKERNEL_TEMPLATES to models/templates of https://github.com/ggml-org/llama.cpp")
    engine = engine_with(request.param.read_text(), tmp_path_factory.mktemp("template"))
    with on_a_thread(engine) as clients:
        clients.engine, clients.takes_tools = engine, request.param.stem not in NO_TOOLS
        yield clients


@pytest.mark.parametrize("api", [Chat, DumpedChat, Responses, Messages])
def test_replies_come_back(server, api):
    def send(reply, history, limit=400, **fields):
        # Some prompts open a think block.
        opened = server.engine.generate([ASK], SamplingParams(max_tokens=0))._reply._parser.think_ending
        server.engine.say(opened + reply)
        answer = server.http.post(api.path, json={api.history: history, api.limit: limit} | fields)
        assert answer.status_code == 200, answer.text
        return answer.json()

    for earlier in (
        send("", [ASK]),
        send("Soon.", [ASK], 0),
        send("<think>Hm.", [ASK]),
        send("Soon.", [ASK]),
    ):
        send("Yes.", [ASK, *api.returned(earlier), ASK])
    if server.takes_tools:
        asking = send(
            f"I'll look.\n{call('tide', city='Brest')}\n{call('tide', city='Cork')}", [ASK], tools=[api.tool]
        )
        history = [ASK, *api.returned(asking), *api.results(asking)]
        answer = send("At ten past.", history, tools=[api.tool])
        prompt = server.engine.spell(server.engine.fake.seen)
        assert all(text in prompt for text in ("Brest", "Cork", "00:10", "01:10")), prompt
        send("Yes.", [*history, *api.returned(answer), ASK], tools=[api.tool])
