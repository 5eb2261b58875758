"""Reads a reply's calls in whichever form they have, and decides which of them count."""

from __future__ import annotations

import json
import secrets

from monokernel.runtime.chat.parsers.cursor import Cursor, NoCall, Reading
from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import Call, arguments_of
from monokernel.runtime.chat.parsers.reply_format import ReplyFormat
from monokernel.runtime.chat.tools import Offer
from monokernel.runtime.completion import ToolCall


def binds_calls(offer: Offer) -> bool:
    """Whether the offer needs a grammar, whatever the answer may be."""
    strict = any(function.strict for function in offer.functions)
    return bool(offer.functions) and (strict or offer.choice == "required" or not offer.parallel)


class CallReader:
    def __init__(self, format: ReplyFormat, offer: Offer) -> None:
        self._own, self._offer = format.family.forms, offer
        self._offered = {function.name: function for function in offer.functions}
        self._bound, self._confined = binds_calls(offer), offer.choice == "required"
        self._ids: set[str] = set()
        self._use(format.forms if offer.functions else [])

    def confine(self) -> None:
        self._bound = self._confined = True
        self._use([(form, family) for form, family in self._forms if form in self._own])

    def read(self, cursor: Cursor, tag: str, in_reasoning: bool) -> Reading[list[ToolCall]]:
        """The calls that follow `tag`. If there are none, the cursor is where it was.

        A model may try a call out in its reasoning, so there it counts only if it ends the reply.
        """
        start = cursor.position
        if self._offer.parallel or not self._ids:
            try:
                calls = yield from self._block(cursor, tag, in_reasoning)
                while in_reasoning and (yield from cursor.peek()):
                    yield from cursor.expect(tag)
                    calls += yield from self._block(cursor, tag, in_reasoning)
                if self._offer.parallel or len(calls) == 1:
                    return [self._finished(*call) for call in calls]
            except NoCall:
                pass
        cursor.position = start
        return []

    def _use(self, forms: list[tuple[Form, Family]]) -> None:
        self._forms = forms
        #: What may start a block anywhere in the text.
        self.tags = tuple(dict.fromkeys(form.tag for form, _ in forms if form.tag))

    def _block(self, cursor: Cursor, tag: str, in_reasoning: bool) -> Reading[list[tuple[Call, Family]]]:
        start = cursor.position
        for form, family in self._forms:
            if form.tag != tag:
                continue
            # A grammar leaves text free, and a form without a tag can be written as text.
            held = self._bound and form in self._own and not in_reasoning and (bool(tag) or self._confined)
            cursor.position = start
            try:
                calls = yield from form.read(cursor, lambda: Call(self._offered, held))  # noqa: B023
            except NoCall:
                continue
            if all(map(_counts, calls)):
                return [(call, family) for call in calls]
        raise NoCall

    def _finished(self, call: Call, family: Family) -> ToolCall:
        id = f"call_{secrets.token_hex(8)}"
        if length := family.id_length:  # The model will look for the result by its own id.
            usable = isinstance(call.id, str) and call.id.isalnum() and len(call.id) == length
            id = call.id if usable and call.id not in self._ids else secrets.token_hex(length)[:length]
        self._ids.add(id)
        return {"id": id, "name": call.name, "arguments": call.arguments}


def _counts(call: Call) -> bool:
    try:  # Infinities and lone surrogates would fail later, in whatever sends the call on.
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    function = call.offered.get(call.name)
    return call.held or not (function and function.strict) or arguments_of(function).admits(call.arguments)
