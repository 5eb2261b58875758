"""A turn's work follows its new text, and the forms for coroutines do it off the event loop."""

import asyncio
import threading

import pytest

from monokernel import MonokernelError, PromptTooLongError, SamplingParams
from tests.runtime.host import HostWork
from tests.runtime.scripted import ScriptedEngine

NOTHING = SamplingParams(max_tokens=0)


def user(text):
    return {"role": "user", "content": text}


def history(turns):
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * 20} for n in range(2 * turns)]


@pytest.fixture
def engine(tiny_model):
    with ScriptedEngine(tiny_model, max_context=65536, slots=2) as engine:
        yield engine.say("Yes.")


@pytest.fixture
def work(engine, monkeypatch):
    return HostWork(engine, monkeypatch)


@pytest.fixture
def session(engine):
    session = engine.session("Be brief.")
    for text in ("Q1", "Q2"):
        session.chat(text).result()
    return session


def test_a_sessions_turn_renders_and_tokenizes_no_more_after_a_long_history(engine, work):
    costs = []
    for turns, text in ((1, "first"), (200, "other")):
        session = engine.session("Be brief.")
        session.chat([*history(turns), user("Go on.")], NOTHING)
        work.tokenized = work.rendered = 0
        session.chat(text, NOTHING)
        costs.append((work.tokenized, work.rendered))
    assert costs[0] == costs[1]
    assert costs[1][0] == len("user\nother")


def test_a_history_that_is_sent_again_has_only_its_new_messages_tokenized(engine, work):
    engine.generate(history(200), NOTHING)
    work.tokenized = 0
    engine.generate([*history(200), user("More?")], NOTHING)
    assert work.tokenized == len("user\nMore?")


@pytest.mark.parametrize("prompt", [str, lambda text: [user(text)]])
def test_a_text_that_grows_has_only_its_end_tokenized_again(engine, work, prompt):
    text = " ".join(map(str, range(8000)))
    engine.generate(prompt(text), NOTHING)
    work.tokenized = 0
    engine.generate(prompt(text + "0 and more"), NOTHING)
    assert 10 < work.tokenized < 1100 < len(text) / 30


#: Each is a method of the engine, the session or the tokenizer, and arguments that it must tokenize.
CALLS = {
    "messages": ("engine", "generate", {"prompt": [user("New")], "think": False}),
    "text": ("engine", "generate", {"prompt": "New"}),
    "session": ("engine", "session", {"system": "New"}),
    "chat": ("session", "chat", {"message": "New"}),
    "append": ("session", "append", {"content": "New"}),
    "generate": ("session", "generate", {"prediction": "New"}),
    "compact": ("session", "compact", {"keep_last": 1}),
    "given summary": ("session", "compact", {"keep_last": 1, "summary": lambda old: old[0]["content"]}),
    "model's summary": ("session", "compact", {"keep_last": 1, "summary": True}),
    "encode": ("tokenizer", "encode", {"text": "New<think>", "special": True}),
}


def call(name, engine, session, prefix="a"):
    owner, method, arguments = CALLS[name]
    owners = {"engine": engine, "session": session, "tokenizer": engine.tokenizer}
    return getattr(owners[owner], prefix + method)(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_an_awaitable_form_does_on_a_thread_what_the_plain_one_does(engine, session, work, name):
    def outcome(result, session):
        if hasattr(result, "result"):
            result = result.result().text, engine.fake.seen
        return getattr(result, "messages", result), session.tokens, session.messages

    twin = session.fork()
    awaited = outcome(asyncio.run(call(name, engine, session)), session)
    assert work.threads and threading.current_thread() not in work.threads
    assert awaited == outcome(call(name, engine, twin, prefix=""), twin)


@pytest.mark.parametrize("name", CALLS)
def test_a_cancelled_call_changes_nothing_though_its_thread_runs_on(engine, session, work, name):
    before = session.tokens, session.messages, engine.stats()

    async def main():
        work.gate.clear()
        task = asyncio.create_task(call(name, engine, session))
        await asyncio.to_thread(work.waiting.wait, 20)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        session.rewind(to=len(before[0]))  # It is free at once.
        work.gate.set()

    asyncio.run(main())  # It waits for the thread.
    assert (session.tokens, session.messages, engine.stats()) == before
    assert session.chat("Next").result().text == "Yes."


@pytest.mark.parametrize(
    ("meanwhile", "cause"), [("session", "session is closed"), ("engine", "engine is closed")]
)
def test_a_session_is_busy_while_a_turn_is_prepared_and_a_close_refuses_the_turn(
    engine, session, work, meanwhile, cause
):
    async def main():
        work.gate.clear()
        turn = asyncio.create_task(session.achat("New"))
        await asyncio.to_thread(work.waiting.wait, 20)
        with pytest.raises(MonokernelError, match="busy"):
            await session.achat("Too soon")
        {"session": session, "engine": engine}[meanwhile].close()
        work.gate.set()
        with pytest.raises(MonokernelError, match=cause):
            await turn

    asyncio.run(main())
    assert (len(session.turns), engine.stats().waiting) == (2, 0)


def test_a_bad_prompt_is_refused_at_the_call_or_at_its_await(tiny_model):
    engine = ScriptedEngine(tiny_model, max_context=64)
    session = engine.session()
    for plain, awaitable in ((engine.generate, engine.agenerate), (session.chat, session.achat)):
        for prompt, error in (("1" * 65, PromptTooLongError), ([{"role": "pirate"}], MonokernelError)):
            with pytest.raises(error) as at_call:
                plain(prompt)
            with pytest.raises(error) as at_await:
                asyncio.run(awaitable(prompt))
            assert str(at_call.value) == str(at_await.value)
    assert session.tokens == []


def test_a_turn_after_a_cancelled_reply_waits_for_its_step_off_the_loop(engine, session):
    stepping, steps = threading.Event(), threading.Event()
    engine.fake.before_step = lambda: stepping.set() or steps.wait(20)

    async def main():
        reply = asyncio.create_task((await session.achat("Q3")).aresult())
        await asyncio.to_thread(stepping.wait, 20)
        reply.cancel()
        await asyncio.wait([reply])
        turn = asyncio.create_task(session.achat("Q4"))
        await asyncio.sleep(0.01)
        assert not turn.done()
        steps.set()
        return await (await turn).aresult()

    assert asyncio.run(main()).text == "Yes."
    assert len(session.turns) == 4


def test_cancelling_a_compaction_cancels_the_summary_that_the_model_is_writing(engine, session):
    before, generated = session.tokens, engine.stats().generated_tokens
    stepping, steps = threading.Event(), threading.Event()
    engine.fake.before_step = lambda: stepping.set() or steps.wait(20)

    async def main():
        task = asyncio.create_task(session.acompact(1, summary=True))
        await asyncio.to_thread(stepping.wait, 20)
        task.cancel()
        await asyncio.wait([task])
        steps.set()

    asyncio.run(main())
    assert session.tokens == before
    engine.generate([1], SamplingParams(max_tokens=1)).result()
    assert (engine.stats().generated_tokens, engine.stats().running) == (generated + 1, 0)


def test_a_coroutine_may_write_the_summary(engine, session):
    async def summarise(old):
        return (await (await engine.agenerate([*old, user("In short?")])).aresult()).text

    engine.say("Short.")
    assert asyncio.run(session.acompact(1, summary=summarise)) == 1
    assert [message["content"] for message in session.messages[2:]] == ["Short.", "Q2", "Yes."]
