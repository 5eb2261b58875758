"""Stop strings, found in text that arrives piece by piece."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

_STAND_INS = re.compile("[\ud800-\udfff]")


def _stand_in(token: int) -> str:
    """Spells a control token, which has no text, in surrogates, which no text has."""
    return chr(0xD800 + token // 1024 % 1024) + chr(0xDC00 + token % 1024)


class StopFilter:
    """Passes text through up to the first stop string, holding back whatever may become one.

    `split` cuts a string at the control tokens that it spells. Such a stop matches those tokens too.
    """

    def __init__(
        self, stops: Sequence[str], split: Callable[[str], Iterable[str | int]] = lambda text: [text]
    ) -> None:
        #: For each way to write a stop, the stop as it was given.
        self._stops = {stop: stop for stop in stops}
        self._stand_ins: dict[int | None, str] = {}
        for stop in stops:
            parts = list(split(stop))
            self._stand_ins |= {part: _stand_in(part) for part in parts if isinstance(part, int)}
            self._stops["".join(part if isinstance(part, str) else _stand_in(part) for part in parts)] = stop
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, token: int | None = None, *, armed: bool = True) -> str:
        """Take a token's text, and give what is now known to come before any stop string.

        A stop that ends while it is not `armed` passes as text.
        """
        text, self._held = self._held + (text or self._stand_ins.get(token, "")), ""
        if not self._initials.isdisjoint(text):
            text = text[: self._cut(text, armed)]
        return self._shown(text)

    def flush(self) -> str:
        """The text still held, once no more will come."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _cut(self, text: str, armed: bool) -> int:
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and armed:
            # The stop that ends first wins, so that the result does not depend on where pieces are cut.
            _, start, stop = min(found)
            self.found = self._stops[stop]
            return start
        for start, character in enumerate(text):
            if character in self._initials:
                rest = text[start:]
                if any(stop.startswith(rest) and stop != rest for stop in self._stops):
                    self._held = rest
                    return start
        return len(text)

    def _shown(self, text: str) -> str:
        return _STAND_INS.sub("", text) if self._stand_ins else text
