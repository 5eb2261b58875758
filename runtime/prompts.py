"""What a caller gives as a prompt, turned into checked token ids."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.loader.model import Model
from monokernel.runtime.ids import checked_ids

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_PROMPT = "The prompt"


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Prompts:
    """Checks prompts against one model and one size of context."""

    def __init__(self, model: Model, max_context: int) -> None:
        self._model = model
        self._max_context = max_context

    def of_messages(self, messages: Messages, **template_options: Any) -> Sequence[int]:
        self.refuse_huge_message(messages)
        return self.of_valid_ids(self._model.template.encode(messages, **template_options))

    def of_text(self, text: str) -> Sequence[int]:
        self.refuse_huge(text)
        return self.of_valid_ids(self._model.tokenizer.encode_prompt(text))

    def of_ids(self, ids: object) -> Sequence[int]:
        return self.of_valid_ids(self.checked(ids))

    def of_valid_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """For ids that are known to be in the vocabulary. Checking a long context takes milliseconds."""
        if not ids:
            raise MonokernelError("The prompt is empty, and the model needs at least one token to go on.")
        self._check_size(ids, _PROMPT)
        return ids

    def prediction(self, prediction: object) -> list[int]:
        if isinstance(prediction, str):
            self.refuse_huge(prediction, "The prediction")
            prediction = self._model.tokenizer.encode(prediction)
        return [] if prediction is None else list(self.checked(prediction, "The prediction"))

    def checked(self, ids: object, what: str = _PROMPT) -> Sequence[int]:
        """A copy of the ids, which may be none."""
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            others = " `generate` also takes text or a list of messages." if what == _PROMPT else ""
            kinds = "a list of token ids" if others else "text or a list of token ids"
            raise MonokernelError(f"{what} must be {kinds}, not {reprlib.repr(ids)}.{others}")
        tokens, vocab = list(ids), self._model.outline.config.vocab
        self._check_size(tokens, what)
        return checked_ids(tokens, vocab)

    def refuse_huge(self, text: object, what: str = _PROMPT) -> None:
        """Spare the caller the wait for megabytes to be tokenized when no tokenization of them could fit."""
        if isinstance(text, str) and len(text) > 1 << 20:
            fewest = len(text) // max(map(len, self._model.tokenizer.vocabulary.tokens))
            if fewest > self._max_context:
                raise self._too_long(what, f"{len(text):,} characters, and so at least {fewest:,} tokens")

    def refuse_huge_message(self, messages: object) -> None:
        """Only the last message is sure to reach the prompt: templates drop parts of earlier ones."""
        if isinstance(messages, Sequence) and messages and isinstance(messages[-1], Mapping):
            self.refuse_huge(messages[-1].get("content"))

    def _check_size(self, ids: Sequence[int], what: str) -> None:
        if len(ids) > self._max_context:
            raise self._too_long(what, f"{len(ids):,} tokens")

    def _too_long(self, what: str, size: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"{what} has {size}, but the context holds {self._max_context:,}. Shorten it, or raise "
            "max_context (-c)."
        )
