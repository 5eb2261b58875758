"""The grammar of an answer that a JSON schema, a regular expression or a GBNF grammar describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from monokernel.errors import MonokernelError
from monokernel.runtime.constraints.lark import Lark, Rule
from monokernel.runtime.constraints.schemas import Schema

if TYPE_CHECKING:
    from monokernel.runtime.params import SamplingParams

#: The characters of a regular expression or a grammar.
MAX_SOURCE = 100_000


def answer_of(params: SamplingParams, lark: Lark) -> Rule:
    if params.regex is not None:
        return _regex(_sized("regex", params.regex), lark)
    if params.grammar is not None:
        from llguidance.gbnf_to_lark import gbnf_to_lark

        lark.add(gbnf_to_lark(_sized("grammar", params.grammar)).replace("start:", "root:"))
        return Rule("root")
    lark.has_json = True
    return lark.json(Schema.of_answer(params.json_schema))


def _regex(regex: str, lark: Lark) -> Rule:
    from llguidance import LLMatcher, regex_to_lark

    terminal = f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'
    if fault := LLMatcher.validate_grammar(f"start: {terminal}"):
        raise MonokernelError(f"The regex cannot be enforced: {' '.join(fault.split())[:300]}")
    return lark.define(terminal, "T{}")


def _sized(name: str, source: str) -> str:
    if len(source) > MAX_SOURCE:
        raise MonokernelError(
            f"The {name} is too large: it has {len(source):,} characters, and the limit is {MAX_SOURCE:,}."
        )
    return source
