"""llguidance's complaints, put in terms of what the caller wrote."""

from __future__ import annotations

import re
from functools import lru_cache

_TOO_COMPLEX = "it is too large: the limit is 1,000,000 steps to build its lexer"
_OWN_WORDS = {
    "oneOf constraints": "a value may fit several choices of a oneOf. Use anyOf",
    "schema too large": "it is too large: the limit is 50,000 steps to merge its allOf and anyOf",
    "grammar.symbols.len()": "it is too large: the limit is 65,000 symbols in its grammar",
    "initial lexer conf": _TOO_COMPLEX,
    "lexer precomputation": _TOO_COMPLEX,
    "NoExtension": "no text satisfies it",
}


def explained(error: str) -> str:
    """Without the place and the excerpt in Lark, which the caller never saw."""
    if own := next((words for sign, words in _OWN_WORDS.items() if sign in error), ""):
        return own
    error = re.split(r"\n\s*\d+ \| |\n<", error)[0].rpartition("\nerror: ")[2]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).split())[-300:]


@lru_cache(maxsize=128)
def fault_of(lark: str) -> str:
    """Why a grammar that names no token is refused, or "". The library lets go of the GIL to find out."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return explained(messages[0]) if failed else ""
