"""`monokernel serve` as a process, on the cpu device."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from click.testing import CliRunner

from monokernel import Engine, SamplingParams
from monokernel.cli.main import main
from monokernel.runtime.server.process import listen
from tests.runtime.server.harness import (
    agent_gguf,
    converse,
    eventually,
    in_a_process,
    log_of_lost_device,
    upload,
)

ENDLESS = {"max_tokens": 1_000_000, "extra_body": {"ignore_eos": True}}


def test_the_official_client_completes_a_conversation_with_a_tool_result(tmp_path):
    options = "--device", "cpu", "--alias", "mine", "--cors-origin", "http://Localhost:1/", "-n", 9
    with in_a_process(agent_gguf(tmp_path / "agent.gguf"), *options, "--parse-special") as clients:
        assert clients.address[0] == "127.0.0.1"
        converse(clients, stream=False)
        converse(clients, stream=True)

        body = {"prompt": "<|im_start|>", "ignore_eos": True, "novel": 1}
        response = clients.http.post("/v1/completions", json=body, headers={"origin": "http://localhost:1"})
        usage = response.json()["usage"]
        assert (response.json()["model"], usage["prompt_tokens"], usage["completion_tokens"]) == (
            "mine",
            1,
            9,
        )
        assert response.headers["access-control-allow-origin"] == "http://localhost:1"
        clients.http.post("/v1/completions", json={})
    assert clients.log == [
        "Ignoring the unknown request field 'novel'.",
        "Refused POST /v1/completions from 127.0.0.1: 400 prompt is missing.",
    ]


def test_32_clients_with_random_disconnects_get_the_right_replies_and_leak_nothing(tiny_model):
    def ask(user):
        return {"prompt": "A prompt that is shared, and longer than a page. " + str(user), "seed": user}

    def visit(user):
        chance = random.Random(user)
        leaves = chance.choice([None, None, "queued", "reading", "whole"])
        # One who leaves asks for more than could be finished before the test gave up.
        body = ask(user) | {"max_tokens": 100_000 if leaves else 8, "ignore_eos": True}
        if leaves == "whole":
            with pytest.raises(httpx.ReadTimeout):
                clients.http.post(
                    "/v1/completions", json=body, timeout=httpx.Timeout(60, read=chance.random() / 4)
                )
            return leaves, ""
        text, events = "", chance.randrange(1, 4)
        with clients.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            for line in [] if leaves == "queued" else response.iter_lines():
                if line.startswith("data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
                    if leaves and not (events := events - 1):
                        break
        return leaves, text

    with in_a_process(tiny_model, "--device", "cpu", "--max-batch", 6, "-c", 100_000) as clients:
        with ThreadPoolExecutor(32) as pool:
            visits = list(pool.map(visit, range(32)))
        eventually(lambda: sum(v for k, v in clients.metrics().items() if k.startswith("responses_t")) == 32)
        eventually(lambda: clients.metrics()["requests_running"] == 0)
        metrics = clients.metrics()
    stayed = sum(leaves is None for leaves, _ in visits)
    assert (metrics["requests_waiting"], metrics["kv_pages_used"]) == (0, 0)
    assert (metrics["responses_total/200"], metrics["responses_total/499"]) == (stayed, 32 - stayed)
    assert {leaves for leaves, _ in visits} == {None, "queued", "reading", "whole"}

    with Engine(tiny_model, device="cpu") as engine:
        for user, (leaves, text) in enumerate(visits):
            params = SamplingParams(seed=user, max_tokens=4096 if leaves else 8, ignore_eos=True)
            alone = ""
            for chunk in engine.generate(ask(user)["prompt"], params):
                alone += chunk.text
                if leaves and len(alone) >= len(text):
                    break
            assert text == (alone[: len(text)] if leaves else alone)


@pytest.mark.slow
def test_sigterm_finishes_what_runs_refuses_newcomers_and_ends_what_outlasts_the_drain(tiny_model):
    with in_a_process(tiny_model, "--device", "cpu", "-c", 100_000, "--drain", 3) as clients:
        endless = clients.complete("a", stream=True, **ENDLESS)
        short = clients.complete("b", stream=True, **ENDLESS | {"max_tokens": 40})
        clients.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        with pytest.raises(httpx.ConnectError):
            clients.http.get("/health")
        assert clients.process.wait(60) == 0


@pytest.mark.slow
def test_sigterm_lets_an_upload_finish_and_gives_503_to_one_that_outlasts_the_drain(tiny_model):
    body = b'{"prompt": "a", "max_tokens": 1}'
    with in_a_process(tiny_model, "--device", "cpu", "--drain", 3) as clients:
        with upload(clients, body, sent=5) as quick, upload(clients, body, sent=5) as slow:
            clients.http.get("/health")
            clients.process.terminate()
            time.sleep(0.5)
            quick.sendall(body[5:])
            assert quick.makefile("rb").read().startswith(b"HTTP/1.1 200")
            head, _, answer = slow.makefile("rb").read().partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 503") and "shutting down" in json.loads(answer)["error"]["message"]
        assert clients.process.wait(60) == 0


@pytest.mark.slow
def test_a_log_that_nobody_reads_stops_no_request(tiny_model):
    with in_a_process(tiny_model, "--device", "cpu") as clients:
        assert {clients.http.get("/" + "x" * 500).status_code for _ in range(1500)} == {404}


LOSING = """
import sys
from unittest.mock import patch
from monokernel import MonokernelError
from monokernel.cli.main import main
from tests.runtime.fakes import ChecksumDevice

def trap():
    device.lost = True
    raise MonokernelError("An illegal address.")

device = ChecksumDevice()
device.before_step = trap
with patch("monokernel.runtime.engine.open_device", lambda *_: device):
    main(["serve", "-m", sys.argv[1], "--port", "0", "-c", "128"])
"""


@pytest.mark.slow
def test_a_lost_device_is_logged_and_ends_the_process_with_an_error(tiny_model):
    log = log_of_lost_device([sys.executable, "-c", LOSING, tiny_model], "illegal address")
    assert log.startswith("Device fault: An illegal address.") and "Traceback" not in log
    assert "Error: The server stopped because its device is lost" in log


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--top-p", "2", "top_p must be"),
        ("--cors-origin", "localhost:3000", "an origin such as"),
        ("--chat-template-kwargs", "[]", "a JSON object"),
        ("--chat-template-kwargs", '{"tools": 1}', "cannot set tools"),
    ],
)
def test_a_bad_default_is_refused_before_any_model_is_loaded(option, value, cause):
    result = CliRunner().invoke(main, ["serve", "-m", "absent.gguf", "--port", "0", option, value])
    assert result.exit_code and cause in result.stderr


def test_a_port_in_use_is_named_before_any_model_is_loaded():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(main, ["serve", "-m", "absent.gguf", "--port", str(port)])
    assert result.exit_code == 1
    assert f"Cannot listen on 127.0.0.1 port {port}" in result.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "monokernel.runtime.server.process")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = CliRunner().invoke(main, ["serve", "-m", "absent.gguf", "--port", "0"])
    assert "The server needs uvicorn. Install the server extra" in result.stderr


def test_an_empty_api_key_is_refused_and_not_taken_for_none():
    result = CliRunner().invoke(main, ["serve", "-m", "absent.gguf", "--port", "0", "--api-key", ""])
    assert (result.exit_code, "not empty" in result.stderr) == (2, True)
