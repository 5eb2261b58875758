"""A conversation that goes on from where it stopped."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, TypeVar

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.loader.text.messages import Think
from monokernel.runtime import checks
from monokernel.runtime.chat import storage
from monokernel.runtime.chat.compaction import Compaction
from monokernel.runtime.chat.parsers.stream import ReplyParser
from monokernel.runtime.chat.tools import Offer
from monokernel.runtime.chat.transcript import SUMMARY_REQUEST, Message, Transcript
from monokernel.runtime.completion import assistant_message, joined
from monokernel.runtime.generation import Generation
from monokernel.runtime.params import SamplingParams
from monokernel.runtime.prompts import Messages, TokenIds, Tools
from monokernel.runtime.pump import on_thread
from monokernel.runtime.reply import Reply

if TYPE_CHECKING:
    from monokernel.runtime.engine import Engine

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class _Asked:
    """The arguments of `chat` that decide its turn."""

    message: str | Mapping[str, Any] | Messages
    think: Think
    tools: Tools | None = None
    choice: str | None = None
    parallel: bool = True


@dataclass
class _Replying:
    """A session's state from the start of a reply until the next change."""

    before: Transcript
    #: What the reply was given. It is `before` for `generate`.
    prompt: Transcript
    reply: Reply

    @cached_property
    def after(self) -> Transcript:
        if self.reply.error:
            return self.before
        whole = joined(self.reply.chunks)
        parsed = self.prompt is not self.before
        message = assistant_message(whole.text, whole.reasoning, whole.tool_calls) if parsed else None
        return self.prompt.extend(self.reply.tokens[self.reply.prompt_tokens :], message)


@dataclass(eq=False, repr=False)
class _Appended:
    """A session's state after `append`. The pieces are joined at the next read, so each is copied once."""

    before: Transcript | _Appended
    ids: Sequence[int]
    #: Of all the session's tokens.
    length: int

    @cached_property
    def after(self) -> Transcript:
        pieces, state = [self.ids], self.before
        while isinstance(state, _Appended):
            pieces.append(state.ids)
            state = state.before
        return state.extend([token for piece in reversed(pieces) for token in piece])


class Session:
    """A growing sequence of tokens, of which only the new ones are prefilled. `Engine.session` makes one.

    It holds no GPU memory: the engine finds its KV by its tokens, and recomputes any that was evicted. Any
    thread may use it, but while a reply or a change is in progress every other call is refused. A call that
    fails changes nothing.

    A change is worked out from the transcript, which never changes, and is then put in place. The forms for
    coroutines do the first part on a thread, so one that is cancelled changes nothing either.
    """

    def __init__(self, engine: Engine, transcript: Transcript) -> None:
        self._engine = engine
        #: Replaced whole, so that reading it needs no lock.
        self._state: Transcript | _Replying | _Appended = transcript
        self._changing = threading.Lock()
        self._closed = False

    @property
    def tokens(self) -> list[int]:
        """Everything that the model has been given or has said, but for a reply in progress and its turn."""
        return self._read()[0].tokens.tolist()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The system text and the turns, as messages that `Engine.generate` takes too."""
        return deepcopy(self._read()[0].messages)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that the next turn is offered."""
        return deepcopy(self._read()[0].tools or [])

    @property
    def turns(self) -> list[int]:
        """For each turn, the length to rewind to in order to take it and all later ones back."""
        return [turn.start for turn in self._read()[0].record]

    def chat(
        self,
        message: str | Mapping[str, Any] | Messages,
        params: SamplingParams | None = None,
        *,
        think: Think = None,
        prediction: str | TokenIds | None = None,
        tools: Tools | None = None,
        tool_choice: str | None = None,
        parallel_tool_calls: bool = True,
    ) -> Generation:
        """Take a turn: a user's text, one message, or several, such as the results of parallel tool calls.

        `tools` replace the session's from this turn on, and [] removes them. Since they stand at the start of
        the prompt, a change has all of it prefilled again. The other arguments are as in `Engine.generate`,
        and hold for this turn.
        """
        asked = _Asked(message, think, tools, tool_choice, parallel_tool_calls)
        with self._change() as before:
            return self._start(self._turn(before, asked, params, prediction))

    async def achat(
        self,
        message: str | Mapping[str, Any] | Messages,
        params: SamplingParams | None = None,
        *,
        think: Think = None,
        prediction: str | TokenIds | None = None,
        tools: Tools | None = None,
        tool_choice: str | None = None,
        parallel_tool_calls: bool = True,
    ) -> Generation:
        """As `chat`, but it renders and tokenizes on a thread."""
        asked = _Asked(message, think, tools, tool_choice, parallel_tool_calls)
        with self._alone():
            return self._start(await self._on_thread(self._turn, asked, params, prediction))

    def append(self, content: str | TokenIds) -> None:
        """Add token ids, or plain text, with no template. After a turn they lengthen its reply."""
        with self._alone():
            self._state = self._appended(content)

    async def aappend(self, content: str | TokenIds) -> None:
        """As `append`, but it tokenizes on a thread."""
        with self._alone():
            state = await on_thread(self._appended, content)
            self._check_open()
            self._state = state

    def generate(
        self, params: SamplingParams | None = None, *, prediction: str | TokenIds | None = None
    ) -> Generation:
        """Continue the tokens as they stand. The reply is not parsed."""
        with self._change() as before:
            return self._start(self._replying(before, params, prediction))

    async def agenerate(
        self, params: SamplingParams | None = None, *, prediction: str | TokenIds | None = None
    ) -> Generation:
        """As `generate`, but it tokenizes the prediction on a thread."""
        with self._alone():
            return self._start(await self._on_thread(self._replying, params, prediction))

    def rewind(self, to: int) -> None:
        """Keep the first `to` tokens."""
        with self._change() as before:
            self._state = before.rewind(checks.integer("to", to, 0, len(before.tokens)))

    def fork(self) -> Session:
        """A session that goes its own way from here. The two share the KV of what they have in common."""
        return Session(self._engine, self._idle())

    def compact(
        self,
        keep_last: int = 4,
        *,
        summary: str | bool | Callable[[list[Message]], str] | None = None,
        params: SamplingParams | None = None,
    ) -> int:
        """Drop all but the last turns, and return how many went. The system text and the tools stay.

        A turn is one `chat` call and its reply. A tool result that is kept keeps the call that it answers and
        the user's last request before it. `summary` takes the dropped turns' place: a text, a function of
        their messages, or True to have the model write one with `params`.
        """
        with self._change() as before:
            plan = Compaction.of(before, keep_last, summary, self._engine.max_context)
            if not plan.dropped:
                return 0
            if summary is True:
                summary = plan.summary_in(self._engine._start(self._summary_reply(plan, params)).result())
            elif callable(summary):
                summary = summary(plan.old_messages())
            self._state = self._compacted(before, plan, summary)
            return plan.dropped

    async def acompact(
        self,
        keep_last: int = 4,
        *,
        summary: str | bool | Callable[[list[Message]], str | Awaitable[str]] | None = None,
        params: SamplingParams | None = None,
    ) -> int:
        """As `compact`, on a thread. A `summary` function runs there too, unless it is a coroutine's."""
        with self._alone():
            plan = await self._on_thread(Compaction.of, keep_last, summary, self._engine.max_context)
            if not plan.dropped:
                return 0
            text: object = summary
            if summary is True:
                reply = await on_thread(self._summary_reply, plan, params)
                text = plan.summary_in(await self._engine._start(reply).aresult())
            elif callable(summary):
                text = await on_thread(lambda: summary(plan.old_messages()))
                text = await text if isawaitable(text) else text
            self._state = await self._on_thread(self._compacted, plan, text)
            return plan.dropped

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session for `Engine.load_session`. The file appears whole or not at all."""
        storage.save(self._idle(), path)

    def close(self) -> None:
        """Cancel any reply, and refuse further calls. Safe to call twice."""
        self._closed = True
        if isinstance(state := self._state, _Replying):
            self._engine._runner.cancel(state.reply)

    def __repr__(self) -> str:
        transcript, _ = self._read()
        return f"<Session of {len(transcript.tokens):,} tokens in {len(transcript.record):,} turns>"

    def __copy__(self) -> Session:
        return self.fork()

    def __deepcopy__(self, _memo: object) -> Session:
        return self.fork()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self) -> tuple[Transcript, bool]:
        """The transcript, and whether a reply is in progress."""
        state = self._state
        if isinstance(state, Transcript):
            return state, False
        if isinstance(state, _Appended):
            return state.after, False
        if state.reply.cancelled:
            self._engine._runner.wait(state.reply)  # Within a step.
        return (state.after, False) if state.reply.done else (state.before, True)

    def _check_open(self) -> None:
        if self._closed:
            raise MonokernelError("This session is closed. Open a new one.")

    def _idle(self) -> Transcript:
        self._check_open()
        transcript, replying = self._read()
        if replying:
            raise MonokernelError(
                "This session is busy with a reply. Wait for its result or cancel it, or give each thread "
                "a session or a fork of its own."
            )
        return transcript

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._changing.acquire(blocking=False):
            raise MonokernelError(
                "This session is busy with another call. Give each thread a session or a fork of its own."
            )
        try:
            yield
        finally:
            self._changing.release()

    @contextmanager
    def _change(self) -> Iterator[Transcript]:
        with self._alone():
            yield self._idle()

    async def _on_thread(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Give `work` the transcript. Getting that may take a step, so the thread does it."""
        result = await on_thread(lambda: work(self._idle(), *arguments))
        self._check_open()
        return result

    def _start(self, state: _Replying) -> Generation:
        generation = self._engine._start(state.reply)
        self._state = state
        return generation

    def _check_fits(self, had: int, has: int) -> None:
        room = self._engine.max_context
        if has > max(room, had):
            remedy = "Compact or rewind it, send less," if had else "Send less,"
            raise PromptTooLongError(
                f"The session would grow from {had:,} to {has:,} tokens, but the context holds {room:,}. "
                f"{remedy} or raise max_context (-c)."
            )

    def _turn(
        self, before: Transcript, asked: _Asked, params: SamplingParams | None, prediction: object
    ) -> _Replying:
        message = (
            {"role": "user", "content": asked.message} if isinstance(asked.message, str) else asked.message
        )
        messages = [message] if isinstance(message, Mapping) else message
        offer = Offer.of(before.tools if asked.tools is None else asked.tools, asked.choice, asked.parallel)
        room, think = self._engine.max_context, before.think if asked.think is None else asked.think
        past = before if asked.tools is None else before.with_tools(offer.schemas or [], room)
        prompt = past.ask(messages, think, offer.choice != "none", room)
        self._check_fits(len(before.tokens), len(prompt.tokens))
        return _Replying(before, prompt, self._reply(prompt, params, prompt.parser(offer), prediction))

    def _replying(self, before: Transcript, params: SamplingParams | None, prediction: object) -> _Replying:
        return _Replying(before, before, self._reply(before, params, None, prediction))

    def _reply(
        self,
        prompt: Transcript,
        params: SamplingParams | None,
        parser: ReplyParser | None,
        prediction: object,
    ) -> Reply:
        tokens = self._engine._prompts.of_valid_ids(prompt.tokens)
        return self._engine._reply_to(tokens, params, parser, prediction)

    def _appended(self, content: str | TokenIds) -> Transcript | _Appended:
        self._check_open()
        state = self._state
        before = state if isinstance(state, _Appended) and "after" not in vars(state) else self._idle()
        had = before.length if isinstance(before, _Appended) else len(before.tokens)
        empty = before if isinstance(before, Transcript) and not had else None
        prompts, tokenizer = self._engine._prompts, self._engine.tokenizer
        if isinstance(content, str):
            prompts.refuse_huge(content, "What is appended")
            first = empty and empty.system is None and not empty.tools
            content = tokenizer.encode_prompt(content) if first else tokenizer.encode_rest(content)
        ids = prompts.checked(content, "What is appended")
        if empty:  # The system text and the tools come first, so only the transcript knows the length.
            after = empty.extend(ids)
            self._check_fits(0, len(after.tokens))
            return after
        self._check_fits(had, had + len(ids))
        return _Appended(before, ids, had + len(ids)) if ids else before

    def _summary_reply(self, plan: Compaction, params: SamplingParams | None) -> Reply:
        params = plan.default_params() if params is None else params
        try:
            return self._turn(plan.old, _Asked(SUMMARY_REQUEST, think=False), params, None).reply
        except PromptTooLongError:
            raise plan.no_room() from None

    def _compacted(self, before: Transcript, plan: Compaction, summary: Any) -> Transcript:
        self._engine._prompts.refuse_huge(summary, "The summary")
        after = before.rebuilt(plan.kept, summary or None)
        self._check_fits(len(before.tokens), len(after.tokens))
        return after
