"""What the largest requests do to another's stream: `python -m tests.runtime.server.load`.

The server has a process of its own, and a stand-in device whose steps sleep for 5 ms. Times are given by the
clock and in the server's CPU time, which a busy machine changes less but which leaves out waits for locks.
"""

import json
import logging
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click

from monokernel import Engine
from monokernel.bench.serve import StandIn
from monokernel.runtime.backends.interface import Detail, Logprobs
from monokernel.runtime.server.app import ServerConfig
from monokernel.runtime.server.process import listen, serve
from tests.runtime.server import load_items
from tests.runtime.server.harness import HELLO, TEMPLATE, Clients

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
SCORED = {"messages": HELLO, "n": 14, "max_tokens": 600, "logprobs": True, "top_logprobs": 20}


class Scoring(StandIn):
    def decode(self, rows, steps=1):
        self._tops = [row.sampling.logprobs for row in rows if row.sampling]
        return super().decode(rows, steps)

    def prefill(self, spans):
        return self.decode([])

    def read(self):
        time.sleep(0.005 if self._tokens else 0)
        return super().read()

    def details(self):
        def scores(top):
            return (Logprobs(self._token, -1.0, tuple((other, -other / 7) for other in range(top))),)

        return [Detail((self._token,), 0, None if top is None else scores(top)) for top in self._tops]


class Outcome(NamedTuple):
    statuses: set[int]
    #: The stream's longest wait, by the clock and in the server's CPU time.
    wait: float
    wait_cpu: float
    #: Until the last answer. The CPU time includes the template's processes, and the stream's own.
    took: float
    took_cpu: float


def run_server(listener, model, template):
    logging.disable()
    with patch("monokernel.runtime.engine.open_device", lambda *given: Scoring(0, 97, given[2])):
        engine = Engine(model, max_context=1 << 17, chat_template=template)
    with engine:
        serve(engine, listener, ServerConfig())


@contextmanager
def stand_in(model="synthetic:tiny", template=TEMPLATE):
    with listen("127.0.0.1", 0) as listener:
        arguments = listener, model, template
        process = multiprocessing.get_context("spawn").Process(target=run_server, args=arguments)
        process.start()
        clients = Clients(f"http://127.0.0.1:{listener.getsockname()[1]}")
    try:
        clients.pid = process.pid
        clients.chat(max_tokens=1)
        yield clients
    finally:
        clients.close()
        process.terminate()
        process.join()


def cpu_time(pid):
    return time.clock_gettime(~pid << 3 | 2)  # What Linux's clock_getcpuclockid gives.


def family_cpu_time(pid):
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return cpu_time(pid) + sum(cpu_time(int(child)) for children in lists for child in children.split())


def beside_a_stream(server, path, copies, fields):
    arrivals, flowing, over = [], threading.Event(), threading.Event()
    body = json.dumps(fields()).encode()

    def listen_to_stream():
        asked = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", TEXT, json=asked) as response:
            for _ in response.iter_raw():
                arrivals.append((time.perf_counter(), cpu_time(server.pid)))
                flowing.set()
                if over.is_set() and len(arrivals) > 1:
                    return
        raise AssertionError("The stream ended.")

    def ask(_):
        with server.http.stream("POST", path, content=body) as response:
            for _ in response.iter_raw():
                pass
        return response.status_code

    with ThreadPoolExecutor(copies + 1) as pool:
        stream = pool.submit(listen_to_stream)
        try:
            assert flowing.wait(60)
            start, used = time.perf_counter(), family_cpu_time(server.pid)
            statuses = set(pool.map(ask, range(copies)))
            took = time.perf_counter() - start, family_cpu_time(server.pid) - used
        finally:
            over.set()
        stream.result()
    waits = (max(b - a for a, b in pairwise(times)) for times in zip(*arrivals, strict=True))
    return Outcome(statuses, *waits, *took)


def history(count, text="Hi"):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count)]


def said(text):
    return {"role": "assistant", "content": text}


def tools(count):
    return [{"function": {"name": f"f{index}", "description": "word " * 600}} for index in range(count)]


#: A route, the copies that are sent at once, and their fields.
SERVED = {
    "logprobs": (CHAT, 1, lambda: SCORED),
    "streamed logprobs": (CHAT, 1, lambda: SCORED | {"stream": True}),
    "128 replies": (CHAT, 1, lambda: SCORED | {"n": 128, "max_tokens": 100}),
    "long history": (CHAT, 1, lambda: {"messages": history(5001), "max_tokens": 1}),
    "ignored numbers": (TEXT, 1, lambda: {"prompt": "a", "x": [0.5] * 1_190_000}),
    "ignored lists": (TEXT, 1, lambda: {"prompt": "a", "x": [{"a": [[], [], []]}] * 19_900}),
    "ignored names": (TEXT, 1, lambda: {"prompt": "a"} | {f"x{index}": "" for index in range(19_900)}),
    "escapes": (TEXT, 1, lambda: {"prompt": "a", "x": '\\"' * 4_000_000}),
    "pieces": ("/tokenize", 1, lambda: {"content": "one two " * 100_000, "with_pieces": True}),
    "counted word": (f"{MESSAGES}/count_tokens", 1, lambda: {"messages": history(1, "ab" * 500_000)}),
    "spelled ids": ("/detokenize", 1, lambda: {"tokens": [97] * 1_000_000}),
    **load_items.SERVED,
}
REFUSED = {
    "histories": (CHAT, 8, lambda: {"messages": history(100_000)}),
    "messages": (MESSAGES, 8, lambda: {"messages": history(100_000), "max_tokens": 1}),
    "items": (RESPONSES, 8, lambda: {"input": history(100_000)}),
    "shorter histories": (CHAT, 1, lambda: {"messages": history(19_999, "one two three")}),
    "parts": (CHAT, 1, lambda: {"messages": [{"role": "user", "content": [{"text": "q " * 20}] * 19_000}]}),
    "earlier message": (
        CHAT,
        1,
        lambda: {"messages": [*history(1, "word " * 2_000_000), said("Hi"), *HELLO]},
    ),
    "earlier reply": (CHAT, 1, lambda: {"messages": [*HELLO, said("word " * 2_000_000), *HELLO]}),
    "one word": (CHAT, 1, lambda: {"messages": [*history(1, "ab" * 5_000_000), said("Hi"), *HELLO]}),
    "shorter word": (CHAT, 1, lambda: {"messages": history(1, "ab" * 500_000)}),
    "tools": (CHAT, 1, lambda: {"messages": HELLO, "tools": tools(4000)}),
    "tokenized word": ("/tokenize", 1, lambda: {"content": "ab" * 4_000_000}),
    "ids": (TEXT, 1, lambda: {"prompt": [97] * 1_190_000}),
    "text": (TEXT, 1, lambda: {"prompt": "word " * 3_000_000}),
    "biases": (TEXT, 1, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(20_000), 1)}),
    "names": (TEXT, 1, lambda: {"prompt": "a"} | load_items.names()),
    "schema": (TEXT, 1, lambda: {"prompt": "a", "json_schema": {"anyOf": [{"const": 1}] * 99_000}}),
    "grammar": (TEXT, 1, lambda: {"prompt": "a", "grammar": "root ::= " + '"a" ' * 2_000_000}),
    **load_items.REFUSED,
}


@click.command(help=__doc__)
@click.option("-m", "--model", default="synthetic:tiny", help="Whose tokenizer to use.")
@click.option("--chat-template-file", type=click.File())
@click.option("--repeats", default=3, help="Each time is the longest of so many.")
@click.argument("names", nargs=-1, type=click.Choice([*SERVED, *REFUSED]))
def main(model, chat_template_file, repeats, names):
    with stand_in(model, chat_template_file.read() if chat_template_file else TEMPLATE) as server:
        print(f"{'':20}{'status':>8}{'wait, s':>10}{'CPU':>10}{'took, s':>10}{'CPU':>10}")
        for name, case in (SERVED | REFUSED).items():
            if name in names or not names:
                statuses, *times = zip(*(beside_a_stream(server, *case) for _ in range(repeats)), strict=True)
                seen = ",".join(map(str, sorted(set().union(*statuses))))
                print(f"{name:20}{seen:>8}", *(f"{max(column):9.3f}" for column in times), flush=True)


if __name__ == "__main__":
    main()
