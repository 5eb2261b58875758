"""Stop strings, found in text that arrives piece by piece."""

from __future__ import annotations

from collections.abc import Sequence


class StopFilter:
    """Passes text through up to the first stop string, holding back whatever may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text
        # The stop that ends first wins, so that the result does not depend on where pieces are cut.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        """The text still held, once no more will come."""
        held, self._held = self._held, ""
        return held
