"""What a reply may be, as a grammar for llguidance."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llguidance import LLMatcher, grammar_from

if TYPE_CHECKING:
    from monokernel.loader.text.tokenizer import Tokenizer
    from monokernel.runtime.chat.parsers.stream import ReplyParser
    from monokernel.runtime.params import SamplingParams


def grammar_of(params: SamplingParams, parser: ReplyParser | None, tokenizer: Tokenizer) -> str | None:
    """None for a reply that is free. There is no parser for a reply to raw text."""
    if params.json_schema is not None:
        return LLMatcher.grammar_from_json_schema(dict(params.json_schema))
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    return None if params.grammar is None else grammar_from("gbnf", params.grammar)
