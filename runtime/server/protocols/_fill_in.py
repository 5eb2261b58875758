"""The prompt that asks a code model for the text between a prefix and a suffix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from monokernel.errors import PromptTooLongError
from monokernel.loader.text import bulk
from monokernel.loader.text.tokenizer import check_text
from monokernel.runtime.engine import Engine
from monokernel.runtime.server.errors import unsupported

Part = str | int


class FillInPrompt:
    def __init__(self, engine: Engine, param: str) -> None:
        """`param` is the field to blame if the model cannot fill in."""
        self._tokenizer, self._context = engine.tokenizer, engine.max_context
        if (marks := engine.tokenizer.vocabulary.fill_in) is None:
            remedy = "This model has no fill-in tokens. Use a code model that has them."
            raise unsupported(param, "Filling in before a suffix", remedy)
        self._marks = marks

    def alone(self, prefix: Iterable[Part], suffix: Iterable[Part]) -> list[int]:
        return self._tokenizer.with_bos(self._gap(prefix, suffix))

    def among(
        self, files: Sequence[tuple[str, str]], prefix: Iterable[Part], suffix: Iterable[Part], reply: int
    ) -> tuple[list[int], bool]:
        """With other files before it, each a name and a text, laid out as llama-server does.

        The first files are left out if the rest leave no room for `reply` tokens. Also return if any was.
        """
        repo, separator = self._marks.repo, self._marks.separator
        head = self._tokenizer.with_bos([] if repo is None else self._ids([repo, "myproject\n"]))
        tail = ([] if separator is None else self._ids([separator, "filename\n"])) + self._gap(prefix, suffix)
        room, kept = self._context - reply - len(head) - len(tail), []
        for name, text in reversed(files):
            title: list[Part] = ["\n\n--- snippet ---\n\n"] if separator is None else [separator, f"{name}\n"]
            try:
                ids = self._ids([*title, text])
            except PromptTooLongError:
                break
            if (room := room - len(ids)) < 0:
                break
            kept.append(ids)
        return [*head, *(token for ids in reversed(kept) for token in ids), *tail], len(kept) < len(files)

    def _gap(self, prefix: Iterable[Part], suffix: Iterable[Part]) -> list[int]:
        ids = self._ids([self._marks.prefix, *prefix, self._marks.suffix, *suffix, self._marks.middle])
        if len(ids) > self._context:
            raise PromptTooLongError(
                f"The prefix and the suffix exceed the {self._context:,} tokens that the context holds. "
                "Shorten them, or raise max_context (-c)."
            )
        return ids

    def _ids(self, parts: Sequence[Part]) -> list[int]:
        """Raises PromptTooLongError for what is far longer than the context."""
        texts = [part for part in parts if isinstance(part, str)]
        for text in texts:
            check_text(text)
        bulk.check_texts(texts, self._context, self._tokenizer.encode)
        return self._tokenizer.encode_parts(parts)
