"""Tools in a session: changing them, choosing among them, and answering their calls."""

import asyncio

import pytest

from monokernel import MonokernelError, PromptTooLongError
from monokernel.loader.model import load_model
from monokernel.runtime.chat.parsers.stream import ReplyParser
from monokernel.runtime.chat.transcript import Transcript
from tests.runtime.scripted import ScriptedEngine

#: As Gemma 4's and gpt-oss's do, it shows a result only beside its call, and under that call's name.
TEMPLATE = """
{%- for t in tools or [] %}({{ t.function.name }}){% endfor %}
{%- for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{{- '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}
{%- for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}
{{- c.function.name }}={{ r.content }};{% endfor %}{% endfor %}
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""


def tide(city: str):
    """High water."""


def now():
    """The time."""


def calling(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def answer(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def names(tools):
    return [tool.get("function", tool)["name"] for tool in tools]


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, chat_template=TEMPLATE)


@pytest.fixture
def engine(model):
    with ScriptedEngine(model) as engine:
        yield engine.say("Yes.")


@pytest.fixture
def agent(engine):
    """It began with `now`, and has had `tide` since its second turn."""
    agent = engine.session("S", tools=[now])
    agent.chat("one").result()
    agent.chat("two", tools=[tide]).result()
    return agent


def seen(engine):
    return engine.spell(engine.fake.seen)


def test_results_are_found_by_their_calls_as_in_the_stateless_history(engine):
    agent = engine.say(calling("now") + calling("tide", '{"city": "Brest"}')).session(tools=[now, tide])
    first, second = agent.chat("When?").result().tool_calls
    agent.chat([answer(second, "6"), answer(first, "5")]).result()
    in_session = seen(engine)
    assert in_session.endswith("</tool_call><|endoftext|>now=5;tide=6;<|im_start|>assistant:")
    engine.generate(agent.messages[:-1], tools=agent.tools).result()
    assert seen(engine) == in_session


def test_a_result_that_answers_no_call_is_not_dropped(engine, agent):
    agent.chat({"role": "tool", "content": "06:10"}).result()
    assert seen(engine).endswith("user:06:10<|im_end|><|im_start|>assistant:")


def test_a_call_keeps_its_id_when_its_reply_grows(engine):
    agent = engine.say(calling("now")).session(tools=[now])
    (call,) = agent.chat("When?").result().tool_calls
    agent.append(calling("now"))
    added = agent.messages[-1]["tool_calls"][1]
    agent.append("\n")
    agent.chat([answer(call, "5"), answer(added, "6")]).result()
    assert "now=5;now=6;" in seen(engine)


def test_new_tools_replace_the_old_and_the_turns_stay(engine, agent):
    in_session = seen(engine)
    assert in_session.startswith("(tide)<|im_start|>system:S") and "now" not in in_session
    engine.generate(agent.messages[:-1], tools=[tide]).result()
    assert seen(engine) == in_session


def test_a_result_may_come_with_tools_that_no_longer_hold_its_call(engine):
    agent = engine.say(calling("now")).session(tools=[now])
    (call,) = agent.chat("When?").result().tool_calls
    reply = agent.chat(answer(call, "5"), tools=[]).result()
    assert seen(engine).startswith("<|im_start|>user:When?") and "now=5;" in seen(engine)
    assert (agent.tools, reply.tool_calls) == ([], [])


def test_the_same_tools_again_cost_no_prefill(agent):
    had = len(agent.tokens)
    assert agent.chat("three", tools=[tide]).result().cached_tokens == had


@pytest.mark.parametrize("change", ["none", "save", "fork", "compact", "summary", "rewind"])
def test_the_new_tools_last(engine, agent, tmp_path, change):
    match change:
        case "save":
            agent.save(tmp_path / "s")
            agent = engine.load_session(tmp_path / "s")
        case "fork":
            agent = agent.fork()
        case "compact" | "summary":
            assert agent.compact(0, summary=change == "summary") == 2
        case "rewind":
            agent.rewind(to=agent.turns[1])
    engine.say(calling("tide", '{"city": "Cork"}'))
    assert names(agent.chat("three").result().tool_calls) == names(agent.tools) == ["tide"]
    assert seen(engine).startswith("(tide)<|im_start|>system:S")


def test_a_forks_tools_are_its_own(agent):
    fork = agent.fork()
    fork.chat("three", tools=[now, tide]).result()
    fork.tools.clear()
    assert (names(agent.tools), names(fork.tools)) == (["tide"], ["now", "tide"])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tools": [now], "tool_choice": "tide"}, MonokernelError, "not offered"),
        ({"tools": [], "tool_choice": "required"}, MonokernelError, "not offered"),
        ({"tools": "now"}, MonokernelError, "must be a list"),
        ({"parallel_tool_calls": 1}, MonokernelError, "True or False"),
        ({"tools": [{"function": {"name": "x" * 2000}}]}, PromptTooLongError, "holds 2,048"),
    ],
)
def test_a_refused_turn_leaves_the_tools_as_they_were(agent, options, error, cause):
    before = agent.tools, agent.tokens
    with pytest.raises(error, match=cause):
        agent.chat("three", **options)
    assert (agent.tools, agent.tokens) == before


@pytest.mark.parametrize("choice", ["required", "now"])
def test_a_call_is_forced_for_one_turn(engine, agent, choice):
    async def turn():
        reply = await agent.achat("three", tools=[now], tool_choice=choice, parallel_tool_calls=False)
        return await reply.aresult()

    engine.say(calling("tide"))  # It is no longer on offer.
    assert names(asyncio.run(turn()).tool_calls) == ["now"]
    engine.say("Yes.")
    assert agent.chat("four").result().text == "Yes."


def test_a_reply_that_may_call_nothing_stays_text_when_it_is_read_again(engine, agent, tmp_path):
    engine.say(calling("tide"))
    assert agent.chat("three", tool_choice="none", think="low").result().tool_calls == []
    agent.save(tmp_path / "s")
    agent = engine.load_session(tmp_path / "s")
    agent.append("!")
    assert agent.messages[-1] == {"role": "assistant", "content": calling("tide") + "!"}


def test_appending_parses_the_reply_once_and_not_for_each_piece(agent, monkeypatch):
    parsed, sort = [], ReplyParser.sort

    def counting(parser, chunk, **options):
        parsed.append(len(chunk.text))
        sort(parser, chunk, **options)

    monkeypatch.setattr(ReplyParser, "sort", counting)
    for _ in range(200):
        agent.append("word ")
        assert len(agent.turns) == 2 and agent.tokens
    assert agent.messages[-1]["content"] == agent.fork().messages[-1]["content"] == "Yes." + "word " * 200
    assert sum(parsed) == 1004


def test_appended_pieces_are_joined_once_and_a_refused_one_changes_nothing(engine, agent, monkeypatch):
    before, joined, extend = agent.tokens, [], Transcript.extend
    monkeypatch.setattr(Transcript, "extend", lambda *given: joined.append(given) or extend(*given))
    pieces = [[n % 256] for n in range(engine.max_context - len(before))]
    for piece in pieces:
        agent.append(piece)
    with pytest.raises(PromptTooLongError, match="from 2,048 to 2,049 tokens"):
        agent.append("!")
    assert agent.tokens == agent.fork().tokens == before + [token for (token,) in pieces]
    assert len(joined) == 1
