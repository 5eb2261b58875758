"""Sorts a streamed reply into reasoning, answer and tool calls. Where the stream is cut makes no difference.

The line breaks around a tag belong to the tag. Whatever is not a whole, well-formed call stays text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache

from monokernel.loader.model import Model
from monokernel.runtime.chat.parsers.cursor import Cursor, Incomplete, NoCall
from monokernel.runtime.chat.parsers.families import Family, all_families
from monokernel.runtime.chat.tools import Offer
from monokernel.runtime.completion import Chunk, ToolCall

#: How many of a prompt's last tokens show whether it opens a think block.
PROMPT_END = 12


class ReplyParser:
    """Each state takes what it can from `_held`, and returns True if another state must go on from there."""

    def __init__(self, families: Sequence[Family], tools: Collection[str] | None, prompt: str = "") -> None:
        """Calls are looked for only if `tools` were offered. The end of `prompt` may open a think block."""
        self._tools = tools or ()
        self._think = dict(family.think for family in families if family.think)
        callers = () if tools is None else families
        self._tagged = {family.call_tag: family for family in callers if family.call_tag}
        self._untagged = [family for family in callers if not family.call_tag]
        #: While a think block is open, the text that would close it.
        self.think_ending = next(
            (end for tag, end in self._think.items() if prompt.rstrip().endswith(tag)), ""
        )
        self._state: Callable[[Chunk, bool], bool] = self._reasoning if self.think_ending else self._opening
        self._after_tag = bool(self.think_ending)
        self._held = self._tag = self._separators = ""
        self._cursor = Cursor()
        self._answered = False
        #: What keeps the text before a call apart from any text after it.
        self._gap = ""

    @classmethod
    def after(cls, prompt: Sequence[int], model: Model, offer: Offer) -> ReplyParser:
        """The parser for the reply to a rendered conversation."""
        tokenizer = model.tokenizer
        families = [f for f in all_families() if f.universal or tokenizer.token_id(f.call_tag) is not None]
        names = {function.name for function in offer.functions}
        return cls(families, names or None, tokenizer.decode(prompt[-PROMPT_END:], special=True))

    def sort(self, chunk: Chunk, last: bool = False) -> None:
        """Replace the chunk's raw text by the reasoning, answer and calls that are certain by now."""
        self._held += chunk.text
        chunk.text = ""
        while True:
            if self._after_tag:
                self._held = self._held.lstrip("\n")
                self._after_tag = not self._held
            try:
                if not self._held or not self._state(chunk, last):
                    return
            except Incomplete:
                return

    def _opening(self, chunk: Chunk, last: bool) -> bool:
        start = self._held.lstrip()
        for tag, ending in self._think.items():
            if start.startswith(tag):
                self.think_ending = ending
                return self._pass_tag(start[len(tag) :], self._reasoning)
        if not last and any(tag.startswith(start) for tag in self._think):
            return False
        self._state = self._answer_start
        return True

    def _reasoning(self, chunk: Chunk, last: bool) -> bool:
        text, tag = self._take_until(self.think_ending.strip(), last=last)
        chunk.reasoning += text
        if not tag:
            return False
        self.think_ending = ""
        return self._pass_tag(self._held.partition(tag)[2], self._answer_start)

    def _answer_start(self, chunk: Chunk, last: bool) -> bool:
        self._held = self._held.lstrip(self._separators)
        for family in self._untagged:
            if calls := self._read_calls(family, last):
                chunk.tool_calls += calls
                self._held, self._separators = self._held[self._cursor.position :], family.separators
                self._cursor = Cursor()
                return True
        self._state = self._answer
        return True

    def _answer(self, chunk: Chunk, last: bool) -> bool:
        if not self._tagged:
            chunk.text += self._held
            self._held = ""
            return False
        text, self._tag = self._take_until(*self._tagged, last=last)
        self._say(chunk, text)
        if self._tag:
            self._cursor, self._state = Cursor(self._held.index(self._tag) + len(self._tag)), self._call
        return bool(self._tag)

    def _call(self, chunk: Chunk, last: bool) -> bool:
        if calls := self._read_calls(self._tagged[self._tag], last):
            chunk.tool_calls += calls
            self._gap = "\n" if self._answered else ""
            return self._pass_tag(self._held[self._cursor.position :], self._answer)
        self._say(chunk, self._held[: self._cursor.start])
        self._held, self._state = self._held[self._cursor.start :], self._answer
        return True

    def _read_calls(self, family: Family, last: bool) -> list[ToolCall]:
        """There are none if the text is no call. Raises Incomplete while that is uncertain."""
        self._cursor.text, self._cursor.position = self._held, self._cursor.start
        try:
            return family.read_calls(self._cursor, self._tools)
        except Incomplete:
            if not last:
                raise
        except NoCall:
            pass
        return []

    def _take_until(self, *tags: str, last: bool) -> tuple[str, str]:
        """Take the text before one of `tags`, or before what may become one. Also return any whole tag."""
        held, match = self._held, _tag_or_its_start(tags).search(self._held)
        tag = match[0] if match and match[0] in tags else ""
        text = held if last and not tag else held[: match.start() if match else None].rstrip("\n")
        self._held = held[len(text) :]
        return text, tag

    def _pass_tag(self, rest: str, state: Callable[[Chunk, bool], bool]) -> bool:
        self._held, self._state, self._after_tag = rest, state, True
        return True

    def _say(self, chunk: Chunk, text: str) -> None:
        if text:
            chunk.text += self._gap + text
            self._gap, self._answered = "", True


@cache
def _tag_or_its_start(tags: tuple[str, ...]) -> re.Pattern[str]:
    starts = (re.escape(tag[:length]) + r"\Z" for tag in tags for length in range(1, len(tag)))
    return re.compile("|".join([*map(re.escape, tags), *starts]))
