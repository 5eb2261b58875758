"""A server that has a reply ready for each request, and strict checks of what it sends."""

import json
import re
from contextlib import contextmanager
from functools import cache

from pydantic import TypeAdapter

from monokernel.runtime.backends.interface import NON_FINITE
from tests.runtime.scripted import QWEN3, ScriptedEngine, real_template
from tests.runtime.server.harness import on_a_thread

CONTEXT = 16384
#: The arguments of a tool, `tide`.
PORT = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest", "Sète"]}},
    "required": ["port"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}


def call(name, /, **arguments):
    """As Qwen writes it."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


#: Reasoning, text and two calls.
BUSY = (
    f"<think>\nTwo ports.\n</think>\n\nI'll look.\n{call('tide', port='Brest')}\n{call('tide', port='Sète')}"
)


class Reciter(ScriptedEngine):
    unsaid = ()

    def recite(self, *replies):
        self.unsaid = list(replies)
        return self

    async def agenerate(self, *arguments, **options):
        if self.unsaid:
            self.say(self.unsaid.pop(0))
        return await super().agenerate(*arguments, **options)

    def fail_after(self, text):
        """The next reply's logits turn to NaN."""
        self.recite().say(*self.tokenizer.encode(text), NON_FINITE)

    @property
    def prompt(self):
        """The last one, as the model read it."""
        return self.spell(self.fake.seen)


@contextmanager
def reciting(model, template=QWEN3, **limits):
    """The clients of a server whose `engine` is a reciter."""
    engine = Reciter(model, max_context=CONTEXT, chat_template=real_template(template))
    with on_a_thread(engine, **limits) as clients:
        clients.engine = engine
        yield clients


def exactly(kind, value):
    """Checks JSON against a client's own type. Nothing is converted, and no field may be unknown."""
    return _adapter(kind).validate_python(value, strict=True, extra="forbid")


def events_of(response):
    """The JSON of a stream's events, each of which must be named for its type."""
    assert (response.status_code, response.headers["content-type"]) == (
        200,
        "text/event-stream; charset=utf-8",
    )
    found = [re.fullmatch(r"event: (.+)\ndata: (.+)", text) for text in response.text.split("\n\n")[:-1]]
    events = [json.loads(match[2]) for match in found]
    assert [match[1] for match in found] == [event["type"] for event in events]
    return events


_adapter = cache(TypeAdapter)
