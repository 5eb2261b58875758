"""Keeps a caller's text from becoming a control token on its way through a chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.loader.text.vocabulary import REPLY_TAGS

_REPLY_TAG = re.compile(f"({'|'.join(map(re.escape, REPLY_TAGS))})")
#: Rare ideographs: no filter changes their case, strips them or, in `repr`, escapes them.
_STAND_INS = range(0x20000, 0x2A6D7)


class Disguise:
    """Keeps the caller's text from spelling a marker while it passes through a template.

    Every marker has a key character, usually `<`. In the caller's text each of those is swapped
    for a character that occurs nowhere else. However the template then cuts and joins that text,
    any marker in its output is its own; the swap is undone in the stretches between them.
    """

    def __init__(self, keys: Iterable[str], texts: Iterable[str]) -> None:
        taken = b"".join([text.encode(errors="surrogatepass") for text in texts]).lower()
        # A stand-in must not occur as a JSON escape either, and the escape's last half shows that.
        unused = (
            c
            for c in map(chr, _STAND_INS)
            if c.encode() not in taken and _escaped(c)[-5:].encode() not in taken
        )
        try:
            self._swaps = [(key, next(unused)) for key in sorted(keys)]
        except StopIteration:
            raise MonokernelError("The conversation holds every rare CJK ideograph. Remove some.") from None
        self._returns = [pair for swap in self._swaps for pair in (swap, tuple(map(_escaped, swap)))]

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        disguised: dict[str, Any] = self.value(message)
        if message["role"] == "assistant" and disguised["content"] != message["content"]:
            # The model wrote these tags, and templates look for them.
            parts = enumerate(_REPLY_TAG.split(message["content"]))
            disguised["content"] = "".join(part if index % 2 else self._text(part) for index, part in parts)
        return disguised

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def remove(self, text: str) -> str:
        for key, stand_in in self._returns:
            text = text.replace(stand_in, key)
        return text

    def _text(self, text: str) -> str:
        for key, stand_in in self._swaps:
            text = text.replace(key, stand_in)
        return text


def key_character(marker: str) -> str:
    """A character of the marker that templates are unlikely to look for in messages."""
    return min(marker, key=lambda c: (c not in "<[", c.isalnum() or c.isspace() or c in '_"\\'))


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
