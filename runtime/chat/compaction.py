"""Which turns a compaction drops, and the summary that the model writes of them."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.runtime import checks
from monokernel.runtime.chat.transcript import Message, Transcript, Turn, messages_of
from monokernel.runtime.completion import Completion
from monokernel.runtime.params import SamplingParams

_SUMMARY_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Compaction:
    #: The turns that stay, each with its reply's tokens.
    kept: list[tuple[Turn, Sequence[int]]]
    dropped: int
    #: The transcript up to the last turns.
    old: Transcript
    max_context: int

    @classmethod
    def of(cls, before: Transcript, keep_last: int, summary: object, max_context: int) -> Compaction:
        keep_last = checks.integer("keep_last", keep_last, 0)
        if not (summary is None or isinstance(summary, str | bool) or callable(summary)):
            raise MonokernelError(f"summary must be a text, a function or True, not {reprlib.repr(summary)}.")
        kept = before.kept_by_compaction(keep_last)
        dropped = len(before.turns) - len(kept)
        old = before.rewind(before.turns[-keep_last].start) if dropped and keep_last else before
        return cls(kept, dropped, old, max_context)

    def old_messages(self) -> list[Message]:
        return deepcopy(messages_of(self.old.turns))

    def default_params(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=min(_SUMMARY_TOKENS, self.max_context // 8))

    def summary_in(self, reply: Completion) -> str:
        if reply.finish_reason == "context_full":
            raise self.no_room()
        if reply.finish_reason == "cancelled" or not reply.text.strip():
            raise MonokernelError("The model wrote no summary, so nothing was dropped. Give one as text.")
        return reply.text

    def no_room(self) -> PromptTooLongError:
        return PromptTooLongError(
            f"The turns to summarise have {len(self.old.tokens):,} tokens, which leaves no room for a "
            f"summary in a context of {self.max_context:,}. Keep more turns, or give the summary as text."
        )
