"""Limits, the key, slow readers, faults and metrics, on a device that the test controls."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from monokernel import MonokernelError
from monokernel.runtime.server import app, uploads
from monokernel.runtime.server.errors import shutting_down
from tests.runtime.host import HostWork
from tests.runtime.scripted import ScriptedEngine
from tests.runtime.server.harness import HELLO, eventually, on_a_thread


@pytest.fixture
def engine(tiny_model):
    return ScriptedEngine(tiny_model).say("12345")


def hold(engine):
    """The device runs no step until the returned event is set."""
    gate = threading.Event()
    engine.fake.before_step = lambda: gate.wait(60)
    return gate


def test_the_key_guards_all_but_health(engine):
    with on_a_thread(engine, api_key="secret") as clients:
        with pytest.raises(openai.AuthenticationError):
            clients.chat()
        statuses = [clients.http.get(path).status_code for path in ("/v1/models", "/metrics", "/health")]
        assert statuses == [401, 401, 200]
        assert clients.http.get("/metrics", headers={b"authorization": b"Bearer \xff"}).status_code == 401
        clients.openai.api_key = "secret"
        assert clients.chat().choices[0].message.content == "12345"


def test_a_body_past_the_limit_gets_413_whether_or_not_it_states_its_length(engine):
    body = b'{"prompt": "a"}'.ljust(100)
    with on_a_thread(engine, max_body_bytes=100) as clients:
        bodies = (body, body + b" ", iter([body, b" "]))
        responses = [clients.http.post("/v1/completions", content=each) for each in bodies]
    assert [response.status_code for response in responses] == [200, 413, 413]
    assert "100 bytes" in responses[1].json()["error"]["message"]


def test_an_unknown_route_or_method_gets_an_error_in_the_same_shape(engine):
    with on_a_thread(engine) as clients:
        responses = [clients.http.post("/v1/embeddings"), clients.http.get("/v1/completions")]
    assert [response.status_code for response in responses] == [404, 405]
    assert "no POST /v1/embeddings" in responses[0].json()["error"]["message"]


def test_a_full_queue_gets_429_until_there_is_room(engine):
    gate = hold(engine)
    with on_a_thread(engine, max_replies=3) as clients:
        waiting = clients.complete("a", n=2, stream=True)
        with pytest.raises(openai.RateLimitError) as refusal:
            clients.complete("a", n=2)
        assert refusal.value.response.headers["retry-after"] == "1"
        with pytest.raises(openai.BadRequestError, match="holds 3 replies"):
            clients.complete("a", n=4)
        gate.set()
        list(waiting)
        assert len(clients.complete("a", n=3).choices) == 3


def test_concurrent_requests_share_steps_and_their_prefix(engine):
    gate = hold(engine)
    with on_a_thread(engine) as clients, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda last: clients.complete([7] * 100 + [last]), range(4))
        eventually(lambda: engine.stats().waiting + engine.stats().running == 4)
        gate.set()
        cached = sorted(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert cached == [0, 100, 100, 100]
    assert max(len({row.slot for row in rows}) for rows, _ in engine.fake.launches) == 4


def test_a_disconnect_during_prefill_frees_the_slot(engine):
    steps = threading.Semaphore(2)
    engine.fake.before_step = lambda: steps.acquire(timeout=60)
    with on_a_thread(engine) as clients:
        with clients.complete([7] * 2000, stream=True):
            eventually(lambda: engine.fake.steps_run == 2)
        eventually(lambda: engine._runner._inbox)
        steps.release(1000)
        eventually(lambda: engine.stats().running == 0)
        assert (engine.fake.steps_run, engine.stats().pages_used) == (3, 0)


def test_others_are_served_while_a_lone_request_is_rendered_and_it_counts_in_the_queue(engine, monkeypatch):
    work = HostWork(engine, monkeypatch)
    work.gate.clear()
    with on_a_thread(engine, max_replies=2) as clients, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(clients.chat)
        assert work.waiting.wait(20)
        assert clients.complete([7]).choices[0].text == "12345"
        with pytest.raises(openai.RateLimitError):
            clients.complete([7], n=2)
        work.gate.set()
        assert slow.result().choices[0].message.content == "12345"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_during_rendering_frees_its_place_and_queues_nothing(engine, monkeypatch, stream):
    work, body = HostWork(engine, monkeypatch), json.dumps({"messages": HELLO, "stream": stream}).encode()
    work.gate.clear()
    with on_a_thread(engine, max_replies=1) as clients:
        with socket.create_connection(clients.address) as leaver:
            head = b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
            leaver.sendall(head + body)
            assert work.waiting.wait(20)
        eventually(lambda: clients.metrics().get("responses_total/499") == 1)
        assert clients.complete([7]).choices[0].text == "12345"
        work.gate.set()
        eventually(lambda: work.tokenized)
        clients.complete([7])
        stats = engine.stats()
    assert (stats.prompt_tokens, stats.waiting, stats.running) == (2, 0, 0)


def test_a_bad_prompt_among_several_leaves_none_of_the_others_running(engine):
    engine.say(*[65] * 2000)
    with on_a_thread(engine) as clients:
        with pytest.raises(openai.BadRequestError) as refusal:
            clients.complete([[7], [7] * 3000], max_tokens=2000)
        assert refusal.value.code == "context_length_exceeded"
        assert (engine.stats().waiting, engine.stats().running, engine.stats().generated_tokens) == (0, 0, 0)


def test_a_large_body_is_parsed_off_the_loop_and_gets_the_same_answers(engine, monkeypatch):
    parse, parsing, gate = uploads.parse, threading.Event(), threading.Event()
    monkeypatch.setattr(uploads, "parse", lambda body: parsing.set() or (gate.wait(20) and parse(body)))
    bodies = [b'{"prompt": "a"}', b'{"prompt": "a", "n": 0}', b'{"prompt": ', b"[" * 100_000]
    with on_a_thread(engine) as clients, ThreadPoolExecutor(1) as pool:
        padded = pool.map(lambda body: clients.http.post("/v1/completions", content=body.ljust(9000)), bodies)
        assert parsing.wait(20) and clients.http.get("/health", timeout=10).status_code == 200
        gate.set()
        assert [response.status_code for response in padded] == [200, 400, 400, 400]


def test_a_request_that_is_parsed_after_the_end_of_a_drain_gets_503(engine):
    service = app.Service(engine, app.ServerConfig())
    service.abandon_all(shutting_down())

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(service.app)) as client:
            return await client.post("http://127.0.0.1/v1/completions", json={"prompt": "a"})

    assert (asyncio.run(post()).status_code, engine.stats().prompt_tokens) == (503, 0)


def test_a_reader_that_stalls_holds_no_slot_and_later_gets_its_tokens_together(tiny_model):
    # Each token's text is longer than a socket's buffers are here, so the first few fill them.
    engine, count = ScriptedEngine(tiny_model, slots=1).say(*[65] * 200), 200
    engine.tokenizer.token_bytes = lambda token, special=False: b"A" * 100_000
    body = json.dumps({"prompt": "a", "max_tokens": count, "stream": True}).encode()
    with on_a_thread(engine) as clients, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(clients.address)
        stalled.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        eventually(lambda: engine.stats().generated_tokens)
        assert clients.complete("b", max_tokens=1).usage.completion_tokens == 1
        assert engine.stats().generated_tokens == count + 1
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        with stalled.makefile("rb") as lines:
            texts = [
                json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith(b"data: {")
            ]
    assert sum(map(len, texts)) == count * 100_000
    assert len(texts) < count / 2


def test_after_a_device_fault_requests_fail_cleanly_and_health_says_so(engine):
    def fault():
        raise MonokernelError("The kernel gave up.")

    with on_a_thread(engine) as clients:
        assert clients.http.get("/health").json() == {"status": "ok", "device": "cpu"}
        engine.fake.before_step = fault
        with pytest.raises(openai.APIError, match="gave up"):
            list(clients.chat(stream=True))
        with pytest.raises(openai.InternalServerError, match="gave up") as failure:
            clients.chat(n=2)
        assert (failure.value.status_code, failure.value.code) == (503, "device_fault")
        health = clients.http.get("/health")
        assert (health.status_code, health.json()["error"]["message"]) == (503, "The kernel gave up.")
        assert clients.metrics()["device_fault"] == 1

        engine.fake.before_step = lambda: None
        assert clients.chat().choices[0].message.content == "12345"
        assert clients.http.get("/health").status_code == 200


def test_metrics_count_tokens_latencies_pages_and_hits(engine):
    with on_a_thread(engine) as clients:
        clients.complete([7] * 40)
        list(clients.complete([7] * 40, stream=True))
        eventually(lambda: clients.metrics()["responses_total/200"] == 2)
        metrics = clients.metrics()
    expected = {
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 2 * 4,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 39,
        "generated_tokens_total": 2 * 6,
        "requests_waiting": 0,
        "requests_running": 0,
        "kv_pages": 4 * 2048 // 32,
        "kv_pages_used": 0,
        "kv_pages_cached": 3,
        "kv_window_pages": 0,
    }
    assert {name: metrics[name] for name in expected} == expected
