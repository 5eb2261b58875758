import asyncio
import threading
from dataclasses import replace

import pytest

from monokernel import MonokernelError, SamplingParams
from tests.runtime.fakes import continuation, next_token
from tests.runtime.scripted import ScriptedEngine

TEN = SamplingParams(max_tokens=10)


@pytest.fixture
def engine(tiny_model):
    with ScriptedEngine(tiny_model, max_context=64) as engine:
        engine.fake.pick = next_token
        yield engine


def gate(engine):
    """Make each step wait for a release of the result."""
    steps = threading.Semaphore(0)

    def wait():
        assert steps.acquire(timeout=20)

    engine.fake.before_step = wait
    return steps


def test_more_coroutines_than_slots_each_get_their_own_reply(engine):
    async def stream(prompt):
        return [token async for chunk in engine.generate(prompt, TEN) for token in chunk.token_ids]

    async def whole(prompt):
        return (await engine.generate(prompt, TEN).aresult()).token_ids

    async def main():
        return await asyncio.gather(*((stream, whole)[n % 2]([n]) for n in range(40)))

    for _ in range(2):  # The engine outlives a loop.
        assert asyncio.run(main()) == [continuation([n], 10) for n in range(40)]


def test_the_loop_runs_while_a_step_is_awaited(engine):
    steps = gate(engine)

    async def main():
        generation = engine.generate([1], TEN)
        first = asyncio.ensure_future(anext(generation))
        await asyncio.sleep(0.01)
        assert not first.done() and generation.ready() == []
        steps.release(100)
        chunks = [await first]
        await generation.aresult()
        chunks += generation.ready()
        assert [chunk async for chunk in generation] == []
        return [token for chunk in chunks for token in chunk.token_ids]

    assert asyncio.run(main()) == continuation([1], 10)


def test_cancelling_the_task_cancels_the_reply_and_keeps_its_tokens(engine):
    steps = gate(engine)

    async def main():
        generation = engine.generate([1], replace(TEN, max_tokens=None))
        steps.release()
        await anext(generation)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(generation.aresult(), 0.01)
        steps.release(100)
        return await generation.aresult()

    reply = asyncio.run(main())
    assert reply.finish_reason == "cancelled"
    assert reply.token_ids in (continuation([1], 1), continuation([1], 2))


@pytest.mark.parametrize("error", [MonokernelError("fault"), ZeroDivisionError("bug")])
def test_a_failure_reaches_the_coroutine_and_the_engine_goes_on(engine, error):
    def fail():
        engine.fake.before_step = lambda: None
        raise error

    engine.fake.before_step = fail
    with pytest.raises(type(error), match=str(error)):
        asyncio.run(engine.generate([1], TEN).aresult())
    assert asyncio.run(engine.generate([1], TEN).aresult()).token_ids == continuation([1], 10)


def test_closing_the_engine_wakes_its_coroutines(engine):
    steps = gate(engine)

    async def main():
        reply = asyncio.ensure_future(engine.generate([1], TEN).aresult())
        await asyncio.sleep(0)
        threading.Timer(0.05, steps.release).start()
        engine.close()
        return await reply

    assert asyncio.run(main()).finish_reason == "cancelled"
