"""What a call is read with, from a text that is still growing."""

from __future__ import annotations

import json
import re
from collections.abc import Generator
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")
#: It yields when it needs more text, and goes on from there. So no part of a call is read twice.
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_ATOM = re.compile(r"<[^<>\s]*>?|[^<\s]+")
#: What a JSON value may hold between its brackets and quotes, and what a string may up to its next escape.
_FILLER = re.compile(r"[\s:,+\-.0-9Eaeflnrstu]*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}


class NoCall(Exception):
    """The text is no call, whatever follows it."""


class Cursor:
    """A place in `text`. Its owner lengthens that, and sets `ended` when no more will come."""

    def __init__(self, text: str = "", position: int = 0) -> None:
        self.text, self.position, self.ended = text, position, False

    def peek(self) -> Reading[str]:
        """The next character that is no white space, or "" at the reply's end. It moves nowhere."""
        start = self.position
        yield from self.run(_SPACE)
        found, self.position = self.text[self.position : self.position + 1], start
        return found

    def take(self, literal: str) -> Reading[bool]:
        """Pass `literal` if it comes next, with any white space or none around its tags and words."""
        start = self.position
        for atom in atoms(literal):
            yield from self.run(_SPACE)
            while not self.text.startswith(atom, self.position):
                if self.ended or not atom.startswith(self.text[self.position : self.position + len(atom)]):
                    self.position = start
                    return False
                yield
            self.position += len(atom)
        return True

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take(literal)):
            raise NoCall

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        yield from self.run(_SPACE)
        if not (word := (yield from self.run(characters))):
            raise NoCall
        return word

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Pass what a pattern of the form [...]* matches."""
        start = self.position
        while (match := characters.match(self.text, self.position)) is not None:
            self.position = match.end()
            if self.position < len(self.text) or self.ended:
                break
            yield
        return self.text[start : self.position]

    def until(self, *ends: str) -> Reading[str]:
        """Pass the text before the first of `ends`, and give it as it is."""
        start = searched = self.position
        while not (found := [at for end in ends if (at := self.text.find(end, searched)) >= 0]):
            if self.ended:
                raise NoCall
            searched = max(start, len(self.text) - max(map(len, ends)))
            yield
        self.position = min(found)
        return self.text[start : self.position]

    def quoted(self) -> Reading[str]:
        """Pass the string that comes next, and give it with its quotes and escapes."""
        yield from self.run(_SPACE)
        start, quote = self.position, (yield from self._character())
        while True:
            yield from self.run(_UNESCAPED[quote])
            if (yield from self._character()) == quote:
                return self.text[start : self.position]
            yield from self._character()

    def json_object(self) -> Reading[dict[str, Any]]:
        """Its strings may hold any tags."""
        yield from self.expect("{")
        start, depth = self.position - 1, 1
        while depth:
            yield from self.run(_FILLER)
            if self.text.startswith('"', self.position):
                yield from self.quoted()
            elif (bracket := (yield from self._character())) in "{}[]":
                depth += 1 if bracket in "{[" else -1
            else:
                raise NoCall
        fields: dict[str, Any] = decode(self.text[start : self.position])
        return fields

    def _character(self) -> Reading[str]:
        while self.position == len(self.text):
            if self.ended:
                raise NoCall
            yield
        self.position += 1
        return self.text[self.position - 1]


@lru_cache(maxsize=1024)
def atoms(literal: str) -> list[str]:
    return _ATOM.findall(literal)


def decode(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # Models put raw line breaks in strings.
    except (ValueError, RecursionError):
        raise NoCall from None
