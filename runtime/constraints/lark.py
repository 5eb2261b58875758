"""Writes a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back, so a text is one literal as far as it is certain, and free text is a
single terminal that knows what ends it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from monokernel.errors import MonokernelError
from monokernel.loader.text.tokenizer import Tokenizer
from monokernel.runtime.constraints.schemas import Schema

MAX_BYTES = 500_000
ANY = "/(?s:.*)/"
#: As `tojson` spaces it in templates. With no choice of white space, the text between values is forced.
_FIXED = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LOOSE = {"whitespace_pattern": r"[ \t\n\r]{1,40}"}


@dataclass(frozen=True, slots=True)
class Rule:
    """An expression in Lark."""

    expression: str

    def __str__(self) -> str:
        return self.expression


#: A string stands for its own text, in which a control token or a tag is that token.
Piece = str | Rule


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    def __init__(self, tokenizer: Tokenizer, *, loose: bool = False) -> None:
        """With `loose`, JSON may have white space of any kind."""
        self._tokenizer = tokenizer
        self._spacing = _LOOSE if loose else _FIXED
        self._names: dict[tuple[str, str], Rule] = {}
        self._lines: list[str] = []
        self._size = 0
        #: Whether the answer is JSON.
        self.has_json = False

    def source(self, start: Rule) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines])

    def define(self, body: str, name: str = "r{}") -> Rule:
        """A rule, or a terminal if `name` is in capitals. An equal one is used again."""
        if (name, body) not in self._names:
            numbered = name.format(len(self._names))
            self._names[name, body] = Rule(numbered.partition("[")[0])
            self.add(f"{numbered}: {body}")
        return self._names[name, body]

    def add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line.encode(errors="replace"))
        if self._size > MAX_BYTES:
            raise MonokernelError(
                f"The constraint is too large: the limit for its grammar is {MAX_BYTES:,} bytes. "
                "Use smaller schemas or fewer tools."
            )

    def rule(self, pieces: Sequence[Piece]) -> Rule:
        return self.either([pieces])

    def either(self, choices: Iterable[Sequence[Piece]]) -> Rule:
        return self.define(" | ".join(map(self._sequence, choices)))

    def optional(self, pieces: Sequence[Piece]) -> Rule:
        return Rule(f"({self._sequence(pieces)})?")

    def repeated(self, item: Rule, between: Piece) -> Rule:
        """Once or more."""
        return self.define(f"{item} ({self._sequence([between, item])})*")

    def json(self, schema: Schema) -> Rule:
        return self.define("%json " + json.dumps(schema.enforced() | {"x-guidance": self._spacing}))

    def token_id(self, text: str) -> int | None:
        return self._tokenizer.vocabulary.ids.get(text)

    def until(self, tag: str, *, tags: bool = False) -> Rule:
        """Any text, and then `tag`: as its tokens or spelled out, since a reader cannot tell those apart.

        With `tags`, the text may hold the model's other tags.
        """
        endings = [str(self.define(f"{ANY} {literal(tag)}", "r{}[lazy]"))]
        parts = list(self._tokenizer.split_markers(tag))
        if parts != [tag]:
            head = parts.pop(0) if isinstance(parts[0], str) else ""
            text = self.define(f"{ANY} {literal(str(head))}" if head else ANY, "T{}")
            endings.append(" ".join([str(text), *map(_atom, parts)]))
        return self.define(f"{self._tagged([tag]) if tags else ''} ({' | '.join(endings)})")

    def text(self, but: Sequence[str]) -> Rule:
        """Any text with any tags, beside an `until` for each of `but`."""
        return self.define(f"{self._tagged(but)} {self.define(ANY, 'T{}')}")

    def _tagged(self, but: Sequence[str]) -> str:
        tokenizer = self._tokenizer
        unfit = {
            *tokenizer.vocabulary.end_tokens,
            *(part for tag in but for part in tokenizer.split_markers(tag)),
        }
        tokens = [
            t for t in tokenizer.vocabulary.markers.values() if t not in unfit and tokenizer.token_bytes(t)
        ]
        return f"({self.define(ANY, 'T{}')} <[{','.join(map(str, tokens))}]>)*" if tokens else ""

    def _sequence(self, pieces: Sequence[Piece]) -> str:
        written: list[str] = []
        for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
            if is_text:
                written += map(_atom, self._tokenizer.split_markers("".join(map(str, run))))
            else:
                written += map(str, run)
        return " ".join(written) or '""'


def _atom(part: str | int) -> str:
    return literal(part) if isinstance(part, str) else f"<[{part}]>"
