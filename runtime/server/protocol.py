"""What an API gives the server, and the tools to read its requests with."""

from __future__ import annotations

import json
import reprlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Self

from pydantic import AfterValidator, ValidationError
from pydantic_core import PydanticCustomError

from monokernel.runtime.engine import Engine
from monokernel.runtime.generation import Generation
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError, invalid, unsupported
from monokernel.runtime.validation import Strict, explain, place

Json = dict[str, Any]


class Protocol(ABC):
    """One request in one API: the replies that its body asks for, and the bytes that tell of them."""

    path: ClassVar[str]
    #: How many replies it asks for.
    size: int
    stream: bool
    #: End a reply at its first tool call.
    one_call = False

    @abstractmethod
    def __init__(self, body: Json, engine: Engine) -> None:
        """Raises ApiError for a bad request. `Engine.agenerate` checks what depends on the model.

        It may run on any thread, and so may `whole`.
        """

    @abstractmethod
    def generate(self) -> AsyncIterator[Generation]:
        """Queue each reply, with `Engine.agenerate`."""

    @abstractmethod
    def whole(self, choices: list[Choice]) -> bytes:
        """The body of a response that is not streamed."""

    def opening(self, choice: Choice) -> bytes:
        """The events before a reply's first token."""
        return b""

    @abstractmethod
    def progress(self, choice: Choice) -> bytes:
        """The events for all that has arrived of a reply, if anything has."""

    @abstractmethod
    def ending(self, choice: Choice) -> bytes:
        """The events after a reply's last token."""

    @abstractmethod
    def closing(self, choices: list[Choice], failure: ApiError | None) -> bytes:
        """The last events of a stream."""

    @staticmethod
    def error(error: ApiError) -> Json:
        """The body of a refusal. By default it has the shape that OpenAI's clients read."""
        return error.body


class Body(Strict):
    """A request's JSON. Each field is honoured, or is known to change nothing, or is refused by name."""

    #: Fields that cannot change a reply.
    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, body: Json) -> Self:
        """A null counts as absent. Of several mistakes, that of the earliest field is told."""
        fields = {name: value for name, value in body.items() if value is not None}
        try:
            request = cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
            if isinstance(cause := error.get("ctx", {}).get("error"), ApiError):
                raise cause from None
            param, value = str(error["loc"][0]), error["input"]
            if error["type"] != "unsupported":
                raise invalid(param, explain(error)) from None
            kind = value.get("type", value) if isinstance(value, dict) else value
            raise unsupported(param, f"{place(error)} {reprlib.repr(kind)}", error["msg"]) from None
        # Not extra="forbid": a name that is not Unicode would hide every other mistake.
        known = {field.alias or name for name, field in cls.__pydantic_fields__.items()}
        for name in fields:
            if name not in known and name not in cls.ignored:
                raise unsupported(name[:80], f"The field {name[:80]!r}")
        return request


def only(*allowed: object, remedy: str = "Leave it out.") -> AfterValidator:
    """For a field whose other values ask for what the server cannot do."""

    def check(value: object) -> object:
        if value not in allowed:
            raise PydanticCustomError("unsupported", remedy)
        return value

    return AfterValidator(check)


def encode(value: object) -> bytes:
    """In ASCII, so that no client's line splitter finds a line break in a reply's text."""
    return json.dumps(value, separators=(",", ":")).encode()


def event(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"
