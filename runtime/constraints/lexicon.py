"""A model's vocabulary as llguidance sees it, and grammars compiled against that."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from monokernel.errors import MonokernelError
from monokernel.loader.text.tokenizer import Tokenizer
from monokernel.runtime.constraints.grammars import Grammar

#: An error goes to whoever sent the grammar, and need not quote it back.
_LIMITS = LLParserLimits(verbose_errors=False)


class _Spellings:
    """What `TokenizerWrapper` reads. No text matches a special token: a grammar names it as `<[id]>`."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = end_tokens[0], tokenizer.bos
        ids = range(len(tokenizer))
        self.tokens = [tokenizer.token_bytes(token, special=True) for token in ids]
        silent = (token for token in ids if not tokenizer.token_bytes(token))
        self.special_token_ids = sorted({*tokenizer.vocabulary.markers.values(), *end_tokens, *silent})

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_exactly(text)


class Lexicon:
    """Threads may share one. It is built at its first use, which takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], vocab: int) -> None:
        """`vocab` is the number of logits, which may exceed that of the tokens."""
        self._tokenizer, self._end_tokens, self._vocab = tokenizer, list(end_tokens), vocab
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens(), grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise MonokernelError(f"The constraint cannot be enforced: {matcher.get_error()[:400]}")
        if isinstance(grammar, Grammar) and grammar.begun:
            begun = self._tokenizer.encode_exactly(grammar.begun, special=True)
            if matcher.validate_tokens(begun) == len(begun):
                matcher.consume_tokens(begun)
        return matcher

    def _tokens(self) -> LLTokenizer:
        if not self._end_tokens:
            raise MonokernelError("This model has no end token, so it could not end a constrained reply.")
        with self._lock:
            if self._built is None:
                spellings = TokenizerWrapper(_Spellings(self._tokenizer, self._end_tokens))
                self._built = LLTokenizer(spellings, n_vocab=self._vocab, eos_token=self._end_tokens)
            return self._built
