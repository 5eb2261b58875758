"""`monokernel serve` as a process, on the cpu device."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from click.testing import CliRunner

from monokernel import Engine, SamplingParams
from monokernel.cli.main import main
from monokernel.runtime.server.process import listen
from tests.runtime.server.harness import agent_gguf, converse, eventually, in_a_process

ENDLESS = {"max_tokens": 1_000_000, "extra_body": {"ignore_eos": True}}


def test_the_official_client_completes_a_conversation_with_a_tool_result(tmp_path):
    with in_a_process(agent_gguf(tmp_path / "agent.gguf"), "--device", "cpu") as clients:
        assert clients.address[0] == "127.0.0.1"
        converse(clients, stream=False)
        converse(clients, stream=True)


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
