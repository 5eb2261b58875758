"""Reads llama.cpp's GBNF.

llguidance comes with a converter, but it changes what a grammar means: `word "s"` can never end.
"""

from __future__ import annotations

import re
from typing import NoReturn

from monokernel.errors import MonokernelError
from monokernel.runtime.constraints.keywords import MAX_COUNT, MAX_DEPTH
from monokernel.runtime.constraints.lark import Lark, Rule, literal
from monokernel.runtime.constraints.terminals import BEYOND_ASCII, Item, characters, write

MAX_SEQUENCE = 500

_SKIPPED = re.compile(r"(?:\s+|#[^\r\n]*)*")
_WORD = re.compile(
    r"""(?P<head>[\w-]+)[ \t]*::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:[^"\\]|\\.)*)"
      | \[(?P<set>(?:[^\]\\]|\\.)*)\]
      | (?P<token>!?<[^>\s]*>)
      | (?P<count>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
      | (?P<sign>[.()|])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ANY = characters(0, 0x10FFFF)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def gbnf(source: str, lark: Lark) -> Rule:
    return write(_Reader(source, lark).root(), lark)


class _Reader:
    def __init__(self, source: str, lark: Lark) -> None:
        self._source, self._lark = source, lark
        self._rules = {"root": Item()}
        self._start = self._end = 0
        self._next()

    def root(self) -> Item:
        while self._kind:
            if self._kind != "head":
                self._fail("expected a rule, such as root ::= ...")
            rule = self._rules.setdefault(self._value, Item())
            self._next()
            rule.choices = self._choices(0)
        if missing := next((name[:80] for name, rule in self._rules.items() if not rule.choices), ""):
            raise MonokernelError(f"The grammar has no rule named {missing}. Add {missing} ::= ...")
        return self._rules["root"]

    def _choices(self, depth: int) -> list[list[Item]]:
        if depth > MAX_DEPTH:
            self._fail(f"it is too deep: the limit is {MAX_DEPTH} levels")
        choices: list[list[Item]] = [[]]
        while self._kind not in ("", "head") and (self._kind, self._value) != ("sign", ")"):
            if (self._kind, self._value) == ("sign", "|"):
                choices.append([])
            elif self._kind != "count":
                if len(choices[-1]) == MAX_SEQUENCE:
                    self._fail(f"it is too large: the limit is {MAX_SEQUENCE} items in a sequence")
                choices[-1].append(self._item(depth))
            elif choices[-1]:
                choices[-1].append(Item("", [[choices[-1].pop()]], *self._count()))
            else:
                self._fail(f"nothing comes before {self._value}")
            self._next()
        return choices

    def _item(self, depth: int) -> Item:
        if self._kind == "name":
            return self._rules.setdefault(self._value, Item())
        if self._kind == "text":
            text = "".join(map(self._unescaped, _CHARACTER.findall(self._value)))
            first = characters(ord(text[0]), ord(text[0])) if text else 0
            return Item(literal(text), regular=True, nullable=not text, first=first)
        if self._kind == "set":
            return self._set()
        if self._kind == "token":
            return Item(self._token())
        if self._value == ".":
            return Item("/(?s:.)/", regular=True, first=_ANY)
        self._next()
        group = Item(choices=self._choices(depth + 1))
        if self._kind != "sign":
            self._fail("expected )")
        return group

    def _set(self) -> Item:
        rest, ranges, listed = _CHARACTER.findall(self._value.removeprefix("^"))[::-1], "", 0
        while rest:
            low = high = self._unescaped(rest.pop())
            if len(rest) > 1 and rest[-1] == "-":
                rest.pop()
                high = self._unescaped(rest.pop())
            if low > high:
                self._fail(f"the range {low!r} to {high!r} runs backwards")
            ranges += rf"\x{{{ord(low):x}}}-\x{{{ord(high):x}}}"
            listed |= characters(ord(low), ord(high))
        if not ranges:
            self._fail("a set of characters is empty")
        if self._value.startswith("^"):
            return Item(f"/[^{ranges}]/", regular=True, first=_ANY & ~listed | BEYOND_ASCII)
        return Item(f"/[{ranges}]/", regular=True, first=listed)

    def _token(self) -> str:
        text = self._value.removeprefix("!")
        number = re.fullmatch(r"<\[(\d{1,9})\]>", text)
        if (token := int(number[1]) if number else self._lark.token_id(text)) is None:
            self._fail(f"the model has no token {text[:80]}")
        return f"<[{'^' * self._value.startswith('!')}{token}]>"

    def _count(self) -> tuple[int, int | None]:
        if self._value in _COUNTS:
            return _COUNTS[self._value]
        bounds = [int(bound) for bound in re.findall(r"\d+", self._value)]
        if bounds != sorted(bounds) or bounds[-1] > MAX_COUNT:
            self._fail(f"the counts in {self._value} must rise, and the limit is {MAX_COUNT:,}")
        return bounds[0], None if len(bounds) == 1 and "," in self._value else bounds[-1]

    def _unescaped(self, character: str) -> str:
        if len(character) > 2:
            code = int(character[2:], 16)
            if code > 0x10FFFF or 0xD800 <= code < 0xE000:
                self._fail(f"{character} is no character")
            return chr(code)
        if len(character) == 2 and character[1].isalnum():
            return _ESCAPES.get(character[1]) or self._fail(f"there is no escape {character}")
        return character[-1]

    def _next(self) -> None:
        skipped = _SKIPPED.match(self._source, self._end)
        self._start = skipped.end() if skipped else self._end
        if word := _WORD.match(self._source, self._start):
            self._kind, self._end = str(word.lastgroup), word.end()
            self._value: str = word[self._kind]
        elif self._start == len(self._source):
            self._kind = self._value = ""
        else:
            self._fail(f"{self._source[self._start : self._start + 20]!r} is not GBNF")

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._start) + 1
        raise MonokernelError(f"The grammar cannot be read on line {line}: {cause}.")
