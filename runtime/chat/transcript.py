"""A session's tokens, and the turns that they spell. Every change makes a new value."""

from __future__ import annotations

import json
import reprlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.loader.model import Model
from monokernel.loader.text.messages import (
    Think,
    check_think,
    normalise_args,
    normalise_messages,
)
from monokernel.runtime.chat.parsers.stream import PROMPT_END, ReplyParser
from monokernel.runtime.chat.tools import Offer, schemas_of
from monokernel.runtime.completion import Chunk, assistant_message
from monokernel.runtime.ids import packed
from monokernel.runtime.prompts import Messages, Tools

Message = dict[str, Any]

SUMMARY_REQUEST = "Summarise our conversation so far in a few sentences. Keep the facts and open tasks."


@dataclass(frozen=True, slots=True)
class Turn:
    """What one `chat` call sent, and the reply.

    From `start` come the template's end of the previous reply and these messages. The reply's own tokens
    run from `reply_start` to the next turn.
    """

    messages: list[Message]
    think: Think
    start: int
    reply_start: int
    reply: Message


@dataclass(frozen=True, slots=True)
class Transcript:
    """Tokens are only ever added or cut. No reply is rendered or tokenized again, so its KV stays valid."""

    model: Model
    system: str | None
    tools: list[dict[str, Any]] | None
    think: Think
    template_args: dict[str, Any]
    #: Never changed in place.
    tokens: array[int] = field(default_factory=packed)
    turns: tuple[Turn, ...] = ()
    #: Where tokens begin that belong to no turn: raw ones, or what a rewind left of a turn's messages.
    loose_from: int | None = None

    @classmethod
    def empty(
        cls, model: Model, system: str | None, tools: Tools | None, think: Think, args: object
    ) -> Transcript:
        if not isinstance(system, str | None):
            raise MonokernelError(
                f"system must be a text, not {reprlib.repr(system)}. Give earlier messages to the first chat."
            )
        given = cls(
            model,
            system,
            schemas_of(tools),
            check_think(think),
            normalise_args(args),
        )
        if system is not None or given.tools or given.template_args:
            given.ask([{"role": "user", "content": "."}], think)  # What the template refuses is refused now.
        return replace(given, tools=_copy(given.tools), template_args=_copy(given.template_args))

    @property
    def messages(self) -> list[Message]:
        return self._head + messages_of(self.turns)

    def parser(self, reply_start: int) -> ReplyParser:
        end = self.tokens[max(reply_start - PROMPT_END, 0) : reply_start]
        return ReplyParser.after(end, self.model, Offer.of(self.tools))

    def ask(self, messages: Messages, think: Think) -> Transcript:
        """Add a turn whose reply is still empty."""
        self._check_whole()
        given, template = normalise_messages(messages), self.model.template
        options: dict[str, Any] = {"tools": self.tools, "think": think, "args": self.template_args}
        if self.turns:
            added = self._end_of_reasoning()
            added += template.encode_after_reply(given, system=self._system_text, **options)
            if added[:1] == [self.tokens[-1]] and added[0] in self.model.end_tokens:
                del added[0]  # The caller has appended it already.
        else:
            added = template.encode(self._head + given, **options)
        start, empty = len(self.tokens), assistant_message("", "", [])
        turn = Turn(_copy(given), think, start, start + len(added), empty)
        return replace(self, tokens=self.tokens + packed(added), turns=(*self.turns, turn))

    def extend(self, ids: Sequence[int], reply: Message | None = None) -> Transcript:
        """Add tokens, which lengthen the last reply if there is one. `reply` is what it then says."""
        if not ids:
            return self
        if not self.tokens and (self.system is not None or self.tools):
            ids = [*self._rendered_head(), *ids]
        longer = replace(self, tokens=self.tokens + packed(ids))
        if self.turns and self.loose_from is None:
            return longer._with_reply(reply)
        return replace(longer, loose_from=self.loose_from or 0)

    def rewind(self, length: int) -> Transcript:
        turns = tuple(turn for turn in self.turns if turn.reply_start <= length)
        end = self._end_of(len(turns) - 1)
        shorter = replace(self, tokens=self.tokens[:length], turns=turns)
        if length > end:
            return replace(shorter, loose_from=end)
        shorter = replace(shorter, loose_from=None)
        return shorter._with_reply(None) if length < end else shorter

    def kept_by_compaction(self, keep_last: int) -> list[tuple[Turn, Sequence[int]]]:
        """The last turns, each with its reply's tokens, after any call that the first one answers."""
        self._check_whole()
        first = max(len(self.turns) - keep_last, 0)
        kept = [(self.turns[i], self._reply_tokens(i)) for i in range(first, len(self.turns))]
        if first and kept and kept[0][0].messages[0]["role"] in ("tool", "function", "ipython"):
            caller = self.turns[first - 1]
            requests = [message for message in messages_of(self.turns[:first]) if message["role"] == "user"]
            bridge = replace(caller, messages=requests[-1:] or caller.messages)
            kept.insert(0, (bridge, self._reply_tokens(first - 1)))
        return kept

    def rebuilt(self, kept: Sequence[tuple[Turn, Sequence[int]]], summary: str | None) -> Transcript:
        """Start afresh with these turns. The template places the system text and the tools anew."""
        result = replace(self, system=self._system_text, tokens=packed(), turns=())
        if summary:
            result = result.ask([{"role": "user", "content": SUMMARY_REQUEST}], self.think)
            ids = result._end_of_reasoning() + self.model.tokenizer.encode(summary)
            result = result.extend(ids, assistant_message(summary, "", []))
        for turn, reply_tokens in kept:
            result = result.ask(turn.messages, turn.think).extend(reply_tokens, turn.reply)
        return result

    @property
    def _head(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    @property
    def _system_text(self) -> str | None:
        """The session's own, or the one that its first turn began with."""
        messages = self._head or (self.turns[0].messages if self.turns else [])
        return messages[0]["content"] if messages and messages[0]["role"] == "system" else None

    def _rendered_head(self) -> list[int]:
        head = self._head or [{"role": "system", "content": ""}]
        return self.model.template.encode(
            head, tools=self.tools, think=self.think, args=self.template_args, add_generation_prompt=False
        )

    def _check_whole(self) -> None:
        if self.loose_from is not None:
            raise MonokernelError(
                f"This session's tokens from {self.loose_from:,} on are no whole turn: they were appended "
                "raw, or a rewind cut a message. Go on with append and generate, or "
                f"rewind(to={self.loose_from})."
            )

    def _end_of(self, index: int) -> int:
        if index < 0:
            return 0
        if index + 1 < len(self.turns):
            return self.turns[index + 1].start
        return len(self.tokens) if self.loose_from is None else self.loose_from

    def _reply_tokens(self, index: int) -> Sequence[int]:
        return self.tokens[self.turns[index].reply_start : self._end_of(index)]

    def _parse_last_reply(self) -> tuple[Chunk, str]:
        """The reply, and the text that would close a think block that it leaves open."""
        start = self.turns[-1].reply_start
        data = b"".join(map(self.model.tokenizer.token_bytes, self.tokens[start:]))
        parser, chunk = self.parser(start), Chunk(data.decode(errors="replace"), [])
        parser.sort(chunk, last=True)
        return chunk, parser.think_ending

    def _with_reply(self, reply: Message | None) -> Transcript:
        if reply is None:
            chunk, _ = self._parse_last_reply()
            reply = assistant_message(chunk.text, chunk.reasoning, chunk.tool_calls)
        return replace(self, turns=(*self.turns[:-1], replace(self.turns[-1], reply=reply)))

    def _end_of_reasoning(self) -> list[int]:
        """A model that is shown a think block left open tends to leave its next one open too."""
        _, ending = self._parse_last_reply()
        return self.model.tokenizer.encode(ending, special=True) if ending else []


def _copy(value: Any) -> Any:
    """As a saved session gives it back, and out of the caller's reach."""
    return json.loads(json.dumps(value))


def messages_of(turns: Sequence[Turn]) -> list[Message]:
    return [message for turn in turns for message in (*turn.messages, turn.reply)]
