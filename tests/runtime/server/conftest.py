import pytest

from tests.runtime.scripted import ScriptedEngine
from tests.runtime.server.harness import TEMPLATE, on_a_thread


@pytest.fixture(scope="module")
def scripted(tiny_model):
    """A server whose model says what `scripted.engine.say` was told. Its template shows some variables."""
    shown = "{{ mood }}{{ enable_thinking }}"
    engine = ScriptedEngine(tiny_model, chat_template=shown + TEMPLATE)
    with on_a_thread(engine) as clients:
        clients.engine = engine
        yield clients
