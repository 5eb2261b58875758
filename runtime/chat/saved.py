"""The fields of a saved session, checked. Only loading one imports this, and with it pydantic."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field, ValidationError, WrapValidator

from monokernel.errors import MonokernelError
from monokernel.loader.model import Model
from monokernel.loader.text.messages import EFFORTS, normalise_args, normalise_messages, normalise_tools
from monokernel.runtime import checks
from monokernel.runtime.chat.transcript import Transcript, Turn
from monokernel.runtime.ids import checked_ids
from monokernel.runtime.validation import Strict, explain

_Think = Annotated[bool | None, WrapValidator(lambda value, flag: value if value in EFFORTS else flag(value))]


class _Turn(Strict):
    messages: Any
    think: _Think
    start: int
    reply_start: int
    reply: Any
    #: The first files lack it.
    may_call: bool = True


class _Session(Strict):
    version: int = Field(ge=1)
    vocabulary: str
    system: str | None
    tools: Any
    think: _Think
    template_args: Any
    turns: list[_Turn] = Field(fail_fast=True)
    loose_from: int | None
    tokens: list[int] = Field(fail_fast=True)


def transcript_of(fields: dict[str, Any], model: Model) -> Transcript:
    try:
        saved = _Session.model_validate(fields)
    except ValidationError as errors:
        raise MonokernelError(explain(errors.errors()[0])) from None
    tokens = checked_ids(saved.tokens, model.outline.config.vocab)
    turns: list[Turn] = []
    reached = 0
    for turn in saved.turns:
        checks.integer("a turn's start", turn.start, reached, len(tokens) if turns else 0)
        reached = checks.integer("a reply's start", turn.reply_start, turn.start + 1, len(tokens))
        normalise_messages([turn.reply])
        messages = normalise_messages(turn.messages)
        turns.append(Turn(messages, turn.think, turn.start, reached, turn.reply, turn.may_call))
    if saved.loose_from is not None or (tokens and not turns):
        checks.integer("loose_from", saved.loose_from, reached, len(tokens) if turns else 0)
    tools, args = normalise_tools(saved.tools), normalise_args(saved.template_args)
    return Transcript(model, saved.system, tools, saved.think, args, tokens, tuple(turns), saved.loose_from)
