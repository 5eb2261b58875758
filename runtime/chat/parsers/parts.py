"""The parts of a call that vary. Each reads itself from a reply, and writes its own grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from monokernel.runtime.chat.parsers.cursor import Cursor, NoCall, Reading, decode
from monokernel.runtime.chat.tools import Function
from monokernel.runtime.constraints.lark import Lark, Piece, Rule
from monokernel.runtime.constraints.schemas import Schema

WORD = re.compile(r"[\w./-]*")


@dataclass(slots=True)
class Call:
    """A call that is being read."""

    offered: Mapping[str, Function]
    #: Whether a grammar made the model write it.
    held: bool
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    id: Any = None


class Part(Protocol):
    def read(self, cursor: Cursor, call: Call) -> Reading[None]: ...

    def write(self, lark: Lark, function: Function) -> list[Piece]: ...


def arguments_of(function: Function) -> Schema:
    return Schema.of_arguments(function.name, function.parameters, function.strict)


class Name:
    def read(self, cursor: Cursor, call: Call) -> Reading[None]:
        for name in sorted((name for name in call.offered if not WORD.fullmatch(name)), reverse=True):
            if (yield from cursor.take(name)):
                call.name = name
                return
        call.name = yield from cursor.word(WORD)

    def write(self, lark: Lark, function: Function) -> list[Piece]:
        return [function.name]


@dataclass(frozen=True, slots=True)
class Id:
    """An id or a number that the model makes up."""

    pattern: str

    def read(self, cursor: Cursor, call: Call) -> Reading[None]:
        call.id = yield from cursor.word(WORD)

    def write(self, lark: Lark, function: Function) -> list[Piece]:
        return [Rule(f"/{self.pattern}/")]


@dataclass(frozen=True, slots=True)
class Maybe:
    """A text that models often leave out. A grammar has it."""

    text: str

    def read(self, cursor: Cursor, call: Call) -> Reading[None]:
        yield from cursor.take(self.text)

    def write(self, lark: Lark, function: Function) -> list[Piece]:
        return [self.text]


class JsonArguments:
    def read(self, cursor: Cursor, call: Call) -> Reading[None]:
        call.arguments = yield from cursor.json_object()

    def write(self, lark: Lark, function: Function) -> list[Piece]:
        return [lark.json(arguments_of(function))]


@dataclass(frozen=True, slots=True)
class JsonCall:
    """An object with the tool's name and its arguments, under these keys or the usual ones."""

    name: str = "name"
    arguments: str = "arguments"
    #: The key of a number that comes first.
    number: str = ""
    #: The pattern of an id that may come last.
    id: str = ""
    #: No tag shows that it is a call, so it must look just like one.
    bare: bool = False

    def read(self, cursor: Cursor, call: Call) -> Reading[None]:
        if self.bare:
            yield from self._check_first_key(cursor)
        fields = yield from cursor.json_object()
        if isinstance(fields.get("function"), dict):  # As the tools were listed to it.
            fields = fields["function"]
        name, may_lack = fields.get(self.name), len(fields) == 1 and not self.bare
        if fields.keys() == {"arguments"} and len(call.offered) == 1 and not self.bare:
            (name,) = call.offered  # Small models leave out the name of the only tool.
        arguments = fields.get("arguments", fields.get("parameters", {} if may_lack else None))
        if isinstance(arguments, str):
            arguments = decode(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise NoCall
        call.name, call.arguments, call.id = name, arguments, fields.get("id")

    def write(self, lark: Lark, function: Function) -> list[Piece]:
        schema = arguments_of(function)
        if self.bare and lark.has_json:
            # Beside an answer in JSON, a literal would win at the first brace that the two share.
            return [lark.json(schema.inside({self.name: {"const": function.name}}, self.arguments))]
        number: list[Piece] = [f'"{self.number}": "', Rule("/[0-9]{1,4}/"), '", '] if self.number else []
        name = json.dumps(function.name, ensure_ascii=False)
        id = [lark.optional([', "id": "', Rule(f"/{self.id}/"), '"'])] if self.id else []
        return ["{", *number, f'"{self.name}": {name}, "{self.arguments}": ', lark.json(schema), *id, "}"]

    def _check_first_key(self, cursor: Cursor) -> Reading[None]:
        """Give up early, so that an answer in JSON streams."""
        start = cursor.position
        yield from cursor.expect('{ "')
        if (yield from cursor.word(WORD)) not in ("name", "parameters", "arguments", "type", "function"):
            raise NoCall
        cursor.position = start
