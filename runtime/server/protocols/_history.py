"""Responses and Messages send a conversation as typed items. This reads them into chat messages."""

from __future__ import annotations

from dataclasses import dataclass, field

from pydantic import PlainValidator
from pydantic_core import PydanticCustomError, PydanticKnownError

from monokernel.loader.text import bulk
from monokernel.runtime.server.job import Json
from monokernel.runtime.validation import Strict

STATELESS = "The server stores nothing, so send the whole conversation."
#: A message with one part, or with a string for its content, is two items.
MAX_ITEMS = 2 * bulk.MAX_MESSAGES
#: The fields that may hold further items.
_HOLDERS = ("input", "messages", "system", "tools", "content", "output", "summary", "source")


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        extras = {
            "reasoning_content": "\n".join(self.thoughts),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        said = {name: value for name, value in extras.items() if value}
        return {"role": self.role, "content": "\n".join(self.texts)} | said


class History:
    """Neighbouring items of one role make one message, with a line break between their texts."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str, *, apart: bool = False) -> None:
        """With `apart`, the text opens a message in any case."""
        turn = self._turn(role, apart)
        if text:
            turn.texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str | None, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str, apart: bool = False) -> _Turn:
        if apart or not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool in the form that templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: v for key, v in function.items() if v is not None}}


def by_type(kinds: dict[str | None, type[Strict]], remedy: str) -> PlainValidator:
    """Reads an object as the kind that its `type` names. None is for an object that has no `type`."""

    def read(value: object) -> Strict:
        if not isinstance(value, dict):
            raise PydanticKnownError("dict_type")
        kind = value.get("type")
        if not isinstance(kind, str | None) or kind not in kinds:
            raise PydanticCustomError("unsupported", remedy)
        return kinds[kind].model_validate(value)

    return PlainValidator(read)


def check_items(body: Json) -> None:
    """Refuse a request with too many items, before each is checked."""
    if isinstance(tools := body.get("tools"), list):
        bulk.check_count(len(tools), bulk.MAX_TOOLS, "tools")
    objects, count = [body], 0
    while objects:
        for value in map(objects.pop().get, _HOLDERS):
            if isinstance(value, dict | str):
                value = [value]
            if isinstance(value, list):
                count += len(value)
                bulk.check_count(count, MAX_ITEMS, "messages, parts and tools")
                objects += (item for item in value if isinstance(item, dict))
