"""What a request may take before it is admitted, fairness between requests, and faults."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import patch

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monokernel import Engine, MonokernelError
from monokernel.runtime.server import health, uploads
from tests.runtime.scripted import ScriptedEngine
from tests.runtime.server.harness import HELLO, eventually, on_a_thread, upload


@pytest.fixture
def engine(tiny_model):
    return ScriptedEngine(tiny_model).say("12345")


def test_a_short_chat_gets_a_slot_beside_more_replies_than_there_are_slots(engine):
    steps = threading.Semaphore(0)
    engine.fake.before_step = lambda: steps.acquire(timeout=60)
    engine.say(*[65] * 50)
    with on_a_thread(engine, slots=4) as clients:
        many = clients.complete("a", n=24, max_tokens=50, stream=True)
        short = clients.complete("b", max_tokens=2, stream=True)
        steps.release(20)
        assert "".join(event.choices[0].text for event in short) == "AA"
        steps.release(10_000)
        texts = [""] * 24
        for event in many:
            texts[event.choices[0].index] += event.choices[0].text
    assert texts == ["A" * 50] * 24


def test_replies_that_join_later_keep_their_seeds_and_a_bad_last_prompt_is_refused_first(tiny_model):
    fields = {"n": 5, "seed": 3, "max_tokens": 3}
    with on_a_thread(Engine(tiny_model, device="cpu", max_context=32), slots=3) as clients:
        together = [choice.text for choice in clients.complete("a", **fields).choices]
        alone = [clients.complete("a", seed=seed, max_tokens=3).choices[0].text for seed in range(3, 8)]
        with pytest.raises(openai.BadRequestError, match="context holds 32"):
            clients.complete([[7]] * 4 + [[7] * 33], stream=True)
    assert together == alone and len(set(alone)) > 1


def test_more_messages_than_could_fit_are_refused_before_any_is_read(scripted):
    error = scripted.http.post("/v1/chat/completions", json={"messages": [0] * 2049}).json()["error"]
    assert (error["code"], "2,049 messages" in error["message"]) == ("context_length_exceeded", True)


@pytest.mark.parametrize(("path", "field"), [("/v1/messages", "messages"), ("/v1/responses", "input")])
def test_more_turns_than_could_fit_are_refused_before_they_are_rendered(scripted, path, field):
    turns = [{"role": ("user", "assistant")[index % 2], "content": "a"} for index in range(2049)]
    assert "2,049 messages" in scripted.http.post(path, json={field: turns}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("item", "limit"), [(b"1", 1_200_000), (b"{}", 100_000), (b'""', 400_000), (b"null", 400_000)]
)
def test_a_body_of_too_many_values_is_refused_unparsed(scripted, item, limit):
    body = b'{"x": [' + b",".join([item] * limit) + b"]} is no JSON"
    error = scripted.http.post("/v1/completions", content=body).json()["error"]
    assert error["code"] == "context_length_exceeded" and f"the limit is {limit:,}." in error["message"]


@pytest.mark.parametrize("piece", [1000, 1 << 18])
def test_the_limit_on_names_is_for_each_object(scripted, monkeypatch, piece):
    def post(**fields):
        return scripted.http.post("/tokenize", json={"content": "a"} | fields).json()

    monkeypatch.setattr(uploads, "_PIECE_BYTES", piece)
    most = {f":{index}}}": "{" for index in range(20_000)}
    assert post(x=most, y=most) == {"tokens": [97]}
    assert "20,001 names in one object" in post(x=most | {"more": 1})["error"]["message"]


@settings(max_examples=60)
@given(st.lists(st.text(alphabet='\\"[]{},:us é'), min_size=1), st.integers(1, 9))
def test_punctuation_in_strings_is_not_counted_wherever_a_piece_ends(texts, piece):
    with patch.object(uploads, "_PIECE_BYTES", piece):
        assert uploads._count_values(bytearray(json.dumps(texts).encode())) == len(texts)


def test_a_large_body_is_read_as_a_small_one_is():
    value = {"a": [1, -2.5e3, float("-inf"), 10**30, {"b": None}], "text": "x" * 100_000}
    parsed = uploads.parse(bytearray(json.dumps(value).encode()))
    assert repr(parsed) == repr(value)


def test_uploads_share_a_budget_that_small_requests_do_not_need(engine, monkeypatch):
    monkeypatch.setattr(uploads, "_LEAST_BUDGET", 0)
    body = b'{"prompt": "a"}'.ljust(100_000)
    with on_a_thread(engine, max_body_bytes=len(body)) as clients:
        with ExitStack() as stack:
            for _ in range(10):
                stack.enter_context(upload(clients, body, sent=len(body) - 1))
            eventually(lambda: clients.http.post("/v1/completions", content=body).status_code == 429)
            assert clients.complete("a").choices[0].text == "12345"
        eventually(lambda: clients.http.post("/v1/completions", content=body).status_code == 200)


def test_an_upload_that_stalls_gets_408(scripted, monkeypatch):
    monkeypatch.setattr(uploads, "_STALL_SECONDS", 0.01)
    with upload(scripted, b'{"prompt": "a"}', sent=3) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_a_huge_header_is_refused_before_it_has_all_come(scripted):
    sent = 0
    with socket.create_connection(scripted.address, timeout=20) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nX: ")
        while sent < 32 << 20:
            sent += connection.send(b"a" * (1 << 16))
    assert sent < 16 << 20
    assert scripted.http.get("/health", headers={"x": "a" * 32_000}).status_code == 200


def test_a_fault_is_named_and_logged_once_and_health_recovers_with_no_traffic(engine, monkeypatch, caplog):
    def fault():
        failures.append(None)
        raise MemoryError if len(failures) == 1 else MonokernelError("A later error.")

    monkeypatch.setattr(health, "_PROBE_SECONDS", 0.01)
    engine.fake.before_step, failures = fault, []
    with on_a_thread(engine) as clients:
        with pytest.raises(openai.InternalServerError, match="MemoryError") as failure:
            clients.chat()
        assert (failure.value.status_code, failure.value.code) == (503, "device_fault")
        eventually(lambda: len(failures) > 2)
        report = clients.http.get("/health")
        assert report.status_code == 503 and "MemoryError" in report.json()["error"]["message"]

        engine.fake.before_step = lambda: None
        eventually(lambda: "The device works again." in caplog.messages)
        report = clients.http.get("/health")
        assert report.status_code == 200 and "MemoryError" in report.json()["last_fault"]
    (logged,) = [line for line in caplog.messages if line.startswith("Device fault")]
    assert "MemoryError" in logged


def test_a_fault_while_a_prompt_is_scored_is_the_servers_and_not_the_clients(engine):
    def fault(*_):
        raise MonokernelError("The kernel gave up.")

    engine.fake.score = fault
    with on_a_thread(engine) as clients, pytest.raises(openai.InternalServerError, match="gave up"):
        clients.complete("abc", echo=True, logprobs=1)


def test_a_lost_device_fails_queued_requests_and_uploads_and_stops_the_server(engine):
    gate = threading.Event()

    def trap():
        gate.wait(60)
        engine.fake.lost = True
        raise MonokernelError("An illegal address.")

    engine.fake.before_step = trap
    with on_a_thread(engine) as clients, ThreadPoolExecutor(6) as pool:
        with upload(clients, b'{"prompt": "a"}', sent=3) as unfinished:
            replies = pool.map(
                lambda _: clients.http.post("/v1/chat/completions", json={"messages": HELLO}), range(6)
            )
            eventually(lambda: engine.stats().waiting + engine.stats().running == 6)
            gate.set()
            for reply in replies:
                assert reply.status_code == 503 and "illegal address" in reply.json()["error"]["message"]
            assert b"illegal address" in unfinished.makefile("rb").read()
        eventually(lambda: not clients.thread.is_alive())
