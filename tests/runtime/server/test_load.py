"""By the clock: no request holds up another's stream, and what cannot fit is refused at once.

The server has a process of its own, and a stand-in device whose steps take a millisecond.
"""

import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from time import perf_counter
from unittest.mock import patch

import pytest

from monokernel import Engine
from monokernel.bench.serve import StandIn
from monokernel.runtime.backends.interface import Detail, Logprobs
from monokernel.runtime.server.app import ServerConfig
from monokernel.runtime.server.process import listen, serve
from tests.runtime.server.harness import HELLO, TEMPLATE, Clients

pytestmark = pytest.mark.slow
CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
SCORED = {"messages": HELLO, "n": 14, "max_tokens": 600, "logprobs": True, "top_logprobs": 20}


class Scoring(StandIn):
    def decode(self, rows, steps=1):
        self._tops = [row.sampling.logprobs for row in rows if row.sampling]
        return super().decode(rows, steps)

    def details(self):
        def scores(top):
            return (Logprobs(self._token, -1.0, tuple((other, -other / 7) for other in range(top))),)

        return [Detail((self._token,), 0, None if top is None else scores(top)) for top in self._tops]


def run_server(listener):
    with patch("monokernel.runtime.engine.open_device", lambda *given: Scoring(1e-3, 97, given[2])):
        engine = Engine("synthetic:tiny", max_context=1 << 17, chat_template=TEMPLATE)
    with engine:
        serve(engine, listener, ServerConfig())


@pytest.fixture(scope="module")
def server():
    with listen("127.0.0.1", 0) as listener:
        process = multiprocessing.get_context("spawn").Process(target=run_server, args=(listener,))
        process.start()
        clients = Clients(f"http://127.0.0.1:{listener.getsockname()[1]}")
    clients.chat(max_tokens=1)
    yield clients
    clients.close()
    process.terminate()
    process.join()


def beside_a_stream(server, path, body, copies):
    """The stream's longest wait, the slowest request's time, and the requests' statuses."""
    arrivals, flowing, over = [], threading.Event(), threading.Event()

    def listen_to_stream():
        asked = {"prompt": "a", "max_tokens": -1, "stream": True}
        with server.http.stream("POST", TEXT, json=asked) as response:
            for _ in response.iter_raw():
                arrivals.append(perf_counter())
                flowing.set()
                if over.is_set():
                    return

    def ask(_):
        start = perf_counter()
        with server.http.stream("POST", path, content=body) as response:
            for _ in response.iter_raw():
                pass
        return perf_counter() - start, response.status_code

    with ThreadPoolExecutor(copies + 1) as pool:
        stream = pool.submit(listen_to_stream)
        assert flowing.wait(60)
        times, statuses = zip(*pool.map(ask, range(copies)), strict=True)
        over.set()
        stream.result()
    wait = max(later - earlier for earlier, later in pairwise(arrivals))
    print(f"The longest wait was {wait:.3f} s, and the slowest request took {max(times):.2f} s.")
    return wait, max(times), set(statuses)


def history(count, text="Hi"):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count)]


def tools(count):
    return [{"function": {"name": f"f{index}", "description": "word " * 600}} for index in range(count)]


SERVED = {
    "logprobs": (CHAT, lambda: SCORED),
    "streamed logprobs": (CHAT, lambda: SCORED | {"stream": True}),
    "128 replies": (CHAT, lambda: SCORED | {"n": 128, "max_tokens": 100}),
    "long history": (CHAT, lambda: {"messages": history(5001), "max_tokens": 1}),
    "ignored numbers": (TEXT, lambda: {"prompt": "a", "x": [0.5] * 1_190_000}),
    "ignored lists": (TEXT, lambda: {"prompt": "a", "x": [{"a": [[], [], []]}] * 19_900}),
    "ignored names": (TEXT, lambda: {"prompt": "a"} | {f"x{index}": "" for index in range(199_000)}),
    "escapes": (TEXT, lambda: {"prompt": "a", "x": '\\"' * 4_000_000}),
    "pieces": ("/tokenize", lambda: {"content": "one two " * 100_000, "with_pieces": True}),
    "ids": ("/detokenize", lambda: {"tokens": [97] * 1_000_000}),
}
REFUSED = {
    "histories": (CHAT, 8, lambda: {"messages": history(100_000)}),
    "messages": (MESSAGES, 8, lambda: {"messages": history(100_000), "max_tokens": 1}),
    "items": (RESPONSES, 8, lambda: {"input": history(100_000)}),
    "shorter histories": (CHAT, 1, lambda: {"messages": history(19_999, "one two three")}),
    "parts": (CHAT, 1, lambda: {"messages": [{"role": "user", "content": [{"text": "a b c d e"}] * 19_000}]}),
    "earlier message": (CHAT, 1, lambda: {"messages": history(2, "word " * 1_000_000) + HELLO}),
    "tools": (CHAT, 1, lambda: {"messages": HELLO, "tools": tools(4000)}),
    "ids": (TEXT, 1, lambda: {"prompt": [97] * 1_190_000}),
    "text": (TEXT, 1, lambda: {"prompt": "word " * 3_000_000}),
    "biases": (TEXT, 1, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(190_000), 1)}),
    "schema": (TEXT, 1, lambda: {"prompt": "a", "json_schema": {"anyOf": [{"const": 1}] * 99_000}}),
    "grammar": (TEXT, 1, lambda: {"prompt": "a", "grammar": "root ::= " + '"a" ' * 2_000_000}),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_large_request_is_served_while_a_stream_flows(server, name):
    path, body = SERVED[name]
    wait, _, statuses = beside_a_stream(server, path, json.dumps(body()).encode(), 1)
    assert statuses == {200} and wait < 0.25


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_too_large_is_refused_within_a_second_while_a_stream_flows(server, name):
    path, copies, body = REFUSED[name]
    wait, slowest, statuses = beside_a_stream(server, path, json.dumps(body()).encode(), copies)
    assert statuses == {400} and wait < 0.25 and slowest < 1
