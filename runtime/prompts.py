"""What a caller gives as a prompt, turned into checked token ids."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.loader.model import Model
from monokernel.loader.text import bulk
from monokernel.loader.text.messages import Think, normalise_messages
from monokernel.runtime import checks
from monokernel.runtime.chat.parsers.stream import ReplyParser
from monokernel.runtime.chat.tools import Offer
from monokernel.runtime.ids import checked_ids
from monokernel.runtime.params import MAX_CONTEXT

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
#: JSON schemas, typed functions and pydantic models.
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]

_PROMPT = "The prompt"


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt as its caller gave it, with all that decides its tokens."""

    content: str | TokenIds | Messages
    tools: Tools | None
    think: Think
    template_args: Mapping[str, Any] | None
    continued: bool
    parse_special: bool

    def __post_init__(self) -> None:
        checks.flag("continue_final_message", self.continued)
        if checks.flag("parse_special", self.parse_special) and self.is_conversation:
            raise MonokernelError(
                "parse_special is for raw text: in messages, only the chat template writes control tokens."
            )
        if not self.is_conversation and (
            self.tools or self.template_args or self.think is not None or self.continued
        ):
            raise MonokernelError(
                "tools, think, template_args and continue_final_message act through the chat template, "
                "so they need messages."
            )

    @property
    def is_conversation(self) -> bool:
        content = self.content
        return isinstance(content, list | tuple) and bool(content) and isinstance(content[0], Mapping)

    @property
    def begun(self) -> str:
        """The text that the reply goes on from."""
        return normalise_messages(cast(Messages, self.content)[-1:])[0]["content"] if self.continued else ""


class Prompts:
    """Checks prompts against one model and one size of context."""

    def __init__(self, model: Model, max_context: int) -> None:
        self._model = model
        self._max_context = max_context
        self._vocab = model.outline.config.vocab

    def read(
        self, prompt: Prompt, tool_choice: object, parallel: bool
    ) -> tuple[Sequence[int], ReplyParser | None]:
        """The prompt's tokens and, for messages, the parser of their reply."""
        offer = Offer.of(prompt.tools, tool_choice, parallel)
        tokens = self.of_valid_ids(self._encode(prompt, offer))
        if not prompt.is_conversation:
            return tokens, None
        return tokens, ReplyParser.after(tokens, self._model, offer, prompt.begun)

    def count(self, prompt: Prompt) -> int:
        """A caller counts to learn whether a prompt fits, so only what fits no context at all is refused."""
        return len(Prompts(self._model, MAX_CONTEXT)._encode(prompt, Offer.of(prompt.tools)))

    def _encode(self, prompt: Prompt, offer: Offer) -> Sequence[int]:
        if isinstance(prompt.content, str):
            self.refuse_huge(prompt.content)
            return self._model.tokenizer.encode_prompt(prompt.content, special=prompt.parse_special)
        if not prompt.is_conversation:
            return self.checked(prompt.content)
        messages = cast(Messages, prompt.content)
        return self._model.template.encode(
            messages,
            tools=offer.schemas,
            think=prompt.think,
            args=prompt.template_args,
            continue_final_message=prompt.continued,
            room=self._max_context,
        )

    def of_ids(self, ids: object) -> Sequence[int]:
        return self.of_valid_ids(self.checked(ids))

    def of_valid_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """For ids that are known to be in the vocabulary. Checking a long context takes milliseconds."""
        if not ids:
            raise MonokernelError("The prompt is empty, and the model needs at least one token to go on.")
        self._check_size(len(ids), _PROMPT)
        return ids

    def prediction(self, prediction: object) -> list[int]:
        if isinstance(prediction, str):
            self.refuse_huge(prediction, "The prediction")
            prediction = self._model.tokenizer.encode(prediction)
        return [] if prediction is None else list(self.checked(prediction, "The prediction"))

    def checked(self, ids: object, what: str = _PROMPT) -> Sequence[int]:
        """A copy of the ids, which may be none."""
        if isinstance(ids, np.ndarray):
            self._check_size(ids.size, what)
            ids = ids.tolist()
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            others = " `generate` also takes text or a list of messages." if what == _PROMPT else ""
            kinds = "a list of token ids" if others else "text or a list of token ids"
            raise MonokernelError(f"{what} must be {kinds}, not {reprlib.repr(ids)}.{others}")
        if isinstance(ids, Sized):
            self._check_size(len(ids), what)
        return checked_ids(self._fitting(list(islice(ids, self._max_context + 1)), what), self._vocab)

    def refuse_huge(self, text: object, what: str = _PROMPT) -> None:
        """Spare the caller the wait for megabytes to be tokenized when they cannot fit."""
        if not isinstance(text, str):
            return
        if len(text) > 1 << 20:
            fewest = len(text) // max(map(len, self._model.tokenizer.vocabulary.tokens))
            if fewest > self._max_context:
                raise self._too_long(what, f"{len(text):,} characters, and so at least {fewest:,} tokens")
        bulk.check_texts([text], self._max_context, self._model.tokenizer.encode, what)

    def _check_size(self, count: int, what: str) -> None:
        if count > self._max_context:
            raise self._too_long(what, f"{count:,} tokens")

    def _fitting(self, start: list[int], what: str) -> list[int]:
        """For ids whose reading was given up once there were too many."""
        if len(start) > self._max_context:
            raise self._too_long(what, f"at least {len(start):,} tokens")
        return start

    def _too_long(self, what: str, size: str) -> PromptTooLongError:
        return bulk.too_long(size, self._max_context, what)
