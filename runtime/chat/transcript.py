"""A session's tokens, and the turns that they spell. Every change makes a new value."""

from __future__ import annotations

import json
import reprlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.loader.model import Model
from monokernel.loader.text.messages import (
    RESULT_ROLES,
    Think,
    check_think,
    normalise_args,
    normalise_messages,
)
from monokernel.loader.text.template import Options
from monokernel.runtime.chat.parsers.reply_format import format_of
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
    #: False if the reply was told to call no tool, so that what looks like a call is text.
    may_call: bool = True


@dataclass(frozen=True)
class Transcript:
    """Tokens are only ever added or cut. No reply is rendered or tokenized again, so its KV stays valid."""

    model: Model
    system: str | None
    tools: list[dict[str, Any]] | None
    think: Think
    template_args: dict[str, Any]
    #: Never changed in place.
    tokens: array[int] = field(default_factory=packed)
    #: The turns. If `stale` is set, the last one's `reply` is what it said before its tokens changed.
    record: tuple[Turn, ...] = ()
    #: Where tokens begin that belong to no turn: raw ones, or what a rewind left of a turn's messages.
    loose_from: int | None = None
    stale: bool = False

    @classmethod
    def empty(
        cls,
        model: Model,
        system: str | None,
        tools: Tools | None,
        think: Think,
        args: object,
        room: int | None = None,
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
            # What the template refuses is refused now.
            given.ask([{"role": "user", "content": "."}], think, room=room)
        return replace(given, tools=_copy(given.tools), template_args=_copy(given.template_args))

    @cached_property
    def turns(self) -> tuple[Turn, ...]:
        """A reply is parsed when it is read, and not each time that it grows."""
        if not self.stale:
            return self.record
        last, (chunk, _) = self.record[-1], self._parse_last_reply()
        for call, known in zip(chunk.tool_calls, last.reply.get("tool_calls", ()), strict=False):
            if call["name"] == known.get("name") and "id" in known:
                call["id"] = known["id"]  # The caller has it, and will answer by it.
        reply = assistant_message(chunk.text, chunk.reasoning, chunk.tool_calls)
        return (*self.record[:-1], replace(last, reply=reply))

    @property
    def messages(self) -> list[Message]:
        return self._head + messages_of(self.turns)

    def parser(self, offer: Offer) -> ReplyParser:
        """For the last turn's reply."""
        start = self.record[-1].reply_start
        return ReplyParser.after(self.tokens[max(start - PROMPT_END, 0) : start], self.model, offer)

    def ask(
        self, messages: Messages, think: Think, may_call: bool = True, room: int | None = None
    ) -> Transcript:
        """Add a turn whose reply is still empty. One that is far longer than `room` is refused quickly."""
        self._check_whole()
        template = self.model.template
        options = Options(tools=self.tools, think=think, args=self.template_args, room=room)
        template.check_size(messages, **options)
        given = normalise_messages(messages)
        if self.turns:
            last = self.turns[-1]
            added = self._up_to_answer()
            added += template.encode_after_reply(
                given, system=self._system_text, reply=last.reply, earlier=self._before_reply(), **options
            )
            if added[:1] == [self.tokens[-1]] and self._closes_reply(added[0]):
                del added[0]  # The model wrote it, or the caller has appended it.
        else:
            added = template.encode(self._head + given, **options)
        start, empty = len(self.tokens), assistant_message("", "", [])
        turn = Turn(_copy(given), think, start, start + len(added), empty, may_call)
        return replace(self, tokens=self.tokens + packed(added), record=(*self.turns, turn), stale=False)

    def extend(self, ids: Sequence[int], reply: Message | None = None) -> Transcript:
        """Add tokens, which lengthen the last reply if there is one. `reply` is what it then says."""
        if not ids:
            return self
        if not self.tokens and (self.system is not None or self.tools):
            ids = [*self._rendered_head(), *ids]
        tokens, record = self.tokens + packed(ids), self._known_turns
        if not record or self.loose_from is not None:
            return replace(self, tokens=tokens, record=record, loose_from=self.loose_from or 0)
        if reply is not None:
            record = (*record[:-1], replace(record[-1], reply=reply))
        return replace(self, tokens=tokens, record=record, stale=reply is None)

    def rewind(self, length: int) -> Transcript:
        record = tuple(turn for turn in self._known_turns if turn.reply_start <= length)
        end = self._end_of(len(record) - 1)
        stale = length < end or (self.stale and len(record) == len(self.record))
        loose_from = end if length > end else None
        return replace(self, tokens=self.tokens[:length], record=record, loose_from=loose_from, stale=stale)

    def with_tools(self, tools: Tools, room: int) -> Transcript:
        """Tools stand at the start, so every turn is laid out anew. Replies keep their tokens."""
        self._check_whole()
        if (schemas := schemas_of(tools)) == self.tools:
            return self
        fresh = Transcript.empty(self.model, self.system, schemas, self.think, self.template_args, room)
        return fresh._replayed((turn, self._reply_tokens(index)) for index, turn in enumerate(self.turns))

    def kept_by_compaction(self, keep_last: int) -> list[tuple[Turn, Sequence[int]]]:
        """The last turns, each with its reply's tokens, after any call that the first one answers."""
        self._check_whole()
        first = max(len(self.turns) - keep_last, 0)
        kept = [(self.turns[i], self._reply_tokens(i)) for i in range(first, len(self.turns))]
        if first and kept and kept[0][0].messages[0]["role"] in RESULT_ROLES:
            caller = self.turns[first - 1]
            requests = [message for message in messages_of(self.turns[:first]) if message["role"] == "user"]
            bridge = replace(caller, messages=requests[-1:] or caller.messages)
            kept.insert(0, (bridge, self._reply_tokens(first - 1)))
        return kept

    def rebuilt(self, kept: Sequence[tuple[Turn, Sequence[int]]], summary: str | None) -> Transcript:
        """Start afresh with these turns. The template places the system text and the tools anew."""
        result = replace(self, system=self._system_text, tokens=packed(), record=(), stale=False)
        if summary:
            result = result.ask([{"role": "user", "content": SUMMARY_REQUEST}], self.think)
            ids = result._up_to_answer() + self.model.tokenizer.encode(summary)
            result = result.extend(ids, assistant_message(summary, "", []))
        return result._replayed(kept)

    def _replayed(self, turns: Iterable[tuple[Turn, Sequence[int]]]) -> Transcript:
        result = self
        for turn, reply_tokens in turns:
            result = result.ask(turn.messages, turn.think, turn.may_call).extend(reply_tokens, turn.reply)
        return result

    @property
    def _known_turns(self) -> tuple[Turn, ...]:
        """`turns` if they have been read, so that the ids in them are kept, and else `record`."""
        known: tuple[Turn, ...] = vars(self).get("turns", self.record)
        return known

    def _before_reply(self) -> Iterator[Message]:
        yield from messages_of(self.turns)[:-1]

    def _closes_reply(self, token: int) -> bool:
        vocabulary = self.model.tokenizer.vocabulary
        in_reply = len(self.tokens) > self.record[-1].reply_start
        return token in self.model.end_tokens or (in_reply and vocabulary.tokens[token] in vocabulary.markers)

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
        if index + 1 < len(self.record):
            return self.record[index + 1].start
        return len(self.tokens) if self.loose_from is None else self.loose_from

    def _reply_tokens(self, index: int) -> Sequence[int]:
        return self.tokens[self.record[index].reply_start : self._end_of(index)]

    def _parse_last_reply(self) -> tuple[Chunk, str]:
        """The reply, and the text that would close a think block that it leaves open."""
        data = b"".join(map(self.model.tokenizer.token_bytes, self._reply_tokens(len(self.record) - 1)))
        offer = Offer.of(self.tools, "auto" if self.record[-1].may_call else "none")
        parser, chunk = self.parser(offer), Chunk(data.decode(errors="replace"), [])
        parser.sort(chunk, last=True)
        return chunk, parser.think_ending

    def _up_to_answer(self) -> list[int]:
        """What the last reply lacks, if it stopped before its answer.

        A model that is shown a think block left open tends to leave its next one open too. Where an answer
        has a header, as gpt-oss's has, a message without one is malformed.
        """
        (chunk, lacking), tokenizer = self._parse_last_reply(), self.model.tokenizer
        if (header := format_of(self.model).family.answer[0]) and not (chunk.text or chunk.tool_calls):
            start = self.record[-1].reply_start
            prompt = tokenizer.decode(self.tokens[max(start - PROMPT_END, 0) : start], special=True)
            if not prompt.endswith(header) and header not in tokenizer.decode(
                self.tokens[start:], special=True
            ):
                lacking += header
        return tokenizer.encode(lacking, special=True) if lacking else []


def _copy(value: Any) -> Any:
    """As a saved session gives it back, and out of the caller's reach."""
    return json.loads(json.dumps(value))


def messages_of(turns: Sequence[Turn]) -> list[Message]:
    return [message for turn in turns for message in (*turn.messages, turn.reply)]
