"""`monokernel chat`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from monokernel.cache import writing
from monokernel.cleanup import locked, unwinding_on_signals
from monokernel.cli._input import BLOCK, Input
from monokernel.cli._options import encoding_option
from monokernel.cli._reply import ctrl_c_cancels, note, report, stream
from monokernel.cli._reply_options import ReplyOptions, check_one_reads_stdin, reply_options
from monokernel.errors import MonokernelError, PromptTooLongError

if TYPE_CHECKING:
    from monokernel.runtime.chat.session import Session
    from monokernel.runtime.engine import Engine

_HELP = f"""\
/undo    Take back the last turn
/clear   Take back every turn
/exit    Leave, as Ctrl-D does
{BLOCK}      Begin or end a message of several lines
Ctrl-C   Stop the reply, or drop what you are typing"""


@click.command("chat")
@reply_options
@click.option("--session", "path", metavar="FILE", help="Go on with the chat in FILE, and keep it there.")
@encoding_option
def command(*, path: str | None, encoding: str | None, **given: Any) -> None:
    """Talk to a model. Only each new turn is prefilled.

    Each line of stdin is a message. Ctrl-C stops a reply, and /help lists the commands. When the context
    fills, the oldest turns are dropped, with a notice.
    """
    check_one_reads_stdin(given, "The messages")
    options = ReplyOptions.of(**given)
    path = path and os.path.expanduser(path)
    with _alone_with(path), options.open_engine() as engine:
        chat, source = _Chat(engine, options, path), Input(encoding)
        if source.interactive:
            note(f"{engine.model_name} on {engine.device}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                message = source.read()
                if message is None or not chat.take(*message):
                    return
            except (KeyboardInterrupt, MonokernelError) as error:
                if not source.interactive:  # A script's later lines assume that this one was answered.
                    raise
                click.echo(f"Error: {error}" if isinstance(error, MonokernelError) else "", err=True)


@contextmanager
def _alone_with(path: str | None) -> Iterator[None]:
    """Each save replaces the file, so a second chat would erase the first one's turns."""
    with ExitStack() as stack:
        if path and (os.path.isfile(path) or not os.path.exists(path)):
            target = Path(os.path.realpath(path))
            digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[
                :16
            ]  # A name may be as long as any.
            stack.enter_context(unwinding_on_signals())
            with writing(path):
                try:
                    stack.enter_context(locked(target.with_name(f".monokernel-chat-{digest}.lock")))
                except BlockingIOError:
                    raise MonokernelError(
                        f"{path} is in use by another chat. Leave that one, or name another file."
                    ) from None
        yield


class _Chat:
    def __init__(self, engine: Engine, options: ReplyOptions, path: str | None) -> None:
        self._engine = engine
        self._options = options
        self._path = path
        if self._path and os.path.exists(self._path):
            self._session = self._resume(self._path)
        else:
            self._session = engine.session(options.system, think=options.think)
        # Learn now, and not after the first message, of a missing template, a bad constraint or a file
        # that cannot be written.
        self._with_room_for("")
        self._save()

    def take(self, text: str, literal: bool) -> bool:
        """Act on one message, and say whether the chat goes on. Only a whole line is a command."""
        match "" if literal else text.strip():
            case "/exit" | "/quit":
                return False
            case "/help":
                note(_HELP)
            case "/undo":
                self._take_back(self._session.turns[-1:])
            case "/clear":
                self._take_back(self._session.turns)
            case _ if text.strip():
                self._answer(text)
        return True

    def _resume(self, path: str) -> Session:
        session, system = self._engine.load_session(path), self._options.system
        if system is not None and session.messages[:1] != [{"role": "system", "content": system}]:
            raise MonokernelError(
                f"{path} has another system message. Leave out --system, or name a new file."
            )
        note(f"[Going on after {_turns(len(session.turns))} from {path}]")
        return session

    def _take_back(self, marks: list[int]) -> None:
        if marks:
            self._session.rewind(to=marks[0])
            self._save()
        note(f"[Took back {_turns(len(marks))}]")

    def _answer(self, text: str) -> None:
        session = self._with_room_for(text)
        if dropped := len(self._session.turns) - len(session.turns):
            note(f"[The context is filling: dropped the oldest {_turns(dropped)}. A larger -c keeps more.]")
        generation = session.chat(text, self._options.params, think=self._options.think)
        with ctrl_c_cancels(generation):
            completion = stream(generation)
            if completion.token_ids or completion.finish_reason != "cancelled":
                self._session = session
            report(completion, f"context {len(self._session.tokens):,} of {self._engine.max_context:,}")
            self._save()

    def _with_room_for(self, text: str) -> Session:
        """A fork whose turns were halved until the message and a fair reply fit."""
        params, context = self._options.params, self._engine.max_context
        reserve = context // 4 if params.max_tokens is None else min(params.max_tokens, context // 4)
        reserve = max(reserve, params.min_tokens or 0)
        session, keep = self._session.fork(), len(self._session.turns)
        nothing = replace(params, max_tokens=0, min_tokens=None)
        while True:
            try:
                trial = session.fork().chat(text, nothing, think=self._options.think)
                if not keep or trial.result().prompt_tokens + reserve <= context:
                    return session
            except PromptTooLongError:
                if not keep:
                    raise
            keep //= 2
            session.compact(keep)

    def _save(self) -> None:
        if self._path is not None:
            self._session.save(self._path)


def _turns(count: int) -> str:
    return f"{count:,} turn{'' if count == 1 else 's'}"
