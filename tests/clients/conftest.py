"""Two servers for the real client packages, which may reach nothing else."""

import socket

import pytest
from huggingface_hub import constants

from monokernel.loader.model import DEFAULT_MODEL
from tests.loader.oracles import on_hub, shared
from tests.runtime.scripted import QWEN2
from tests.runtime.server.harness import in_a_process
from tests.runtime.server.reciter import reciting

#: What the packages would export or download unasked. Some read these at import, so tests import them late.
QUIET = {
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_OFFLINE_MODE": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="package", autouse=True)
def _quiet():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # It has read its variable already.
        yield


@pytest.fixture(scope="package")
def _reciting(tiny_model):
    with reciting(tiny_model) as clients:
        yield clients.engine, clients.address


@pytest.fixture(scope="package")
def _trained():
    """SmolLM2 has no template for tools, and makes valid calls only when it is held to them."""
    options = "--device", "cpu", "--temp", 0, "--chat-template-file", shared(f"templates/{QWEN2}.jinja")
    with in_a_process(on_hub(DEFAULT_MODEL), *options) as clients:
        yield clients.address


@pytest.fixture
def point_at(monkeypatch):
    """Points every client at a server, as a user would. A try to reach any other fails the test."""
    strays = []

    def point(address):
        def guard(call, wanted):
            def guarded(*arguments, **options):
                if not wanted(*arguments):
                    strays.append(arguments)
                    raise OSError("A client may talk to the test's server alone.")
                return call(*arguments, **options)

            return guarded

        host, port = address
        for vendor, path in [("OPENAI", "/v1"), ("ANTHROPIC", "")]:
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://{host}:{port}{path}")
            monkeypatch.setenv(f"{vendor}_API_KEY", "unused")
        lookup = guard(socket.getaddrinfo, lambda name, *_: name in (host, host.encode()))
        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        monkeypatch.setattr(
            socket.socket, "connect", guard(socket.socket.connect, lambda _, to: to == address)
        )

    yield point
    assert not strays


@pytest.fixture
def reciter(_reciting, point_at):
    """The engine behind a server whose replies the test chooses."""
    engine, address = _reciting
    point_at(address)
    return engine.recite()


@pytest.fixture(params=["reciter", "smollm2"])
def answers(request, point_at):
    """Takes the replies for the reciter. SmolLM2 must find its own."""
    if request.param == "reciter":
        return request.getfixturevalue("reciter").recite
    point_at(request.getfixturevalue("_trained"))
    return lambda *_: None
