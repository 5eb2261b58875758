"""The grammar of an answer that a JSON schema, a regular expression or a GBNF grammar describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from monokernel.errors import MonokernelError
from monokernel.loader.text.tokenizer import check_text
from monokernel.runtime.constraints.faults import fault_of
from monokernel.runtime.constraints.gbnf import gbnf
from monokernel.runtime.constraints.lark import Lark, Rule
from monokernel.runtime.constraints.schemas import Schema

if TYPE_CHECKING:
    from monokernel.runtime.params import SamplingParams

#: In characters.
MAX_SOURCE = {"regex": 20_000, "grammar": 100_000}


def answer_of(params: SamplingParams, lark: Lark) -> Rule:
    if params.regex is not None:
        return _regex(_sized("regex", params.regex), lark)
    if params.grammar is not None:
        return gbnf(_sized("grammar", params.grammar), lark)
    lark.has_json = True
    return lark.json(Schema.of_answer(params.json_schema))


def _regex(regex: str, lark: Lark) -> Rule:
    from llguidance import regex_to_lark

    terminal = f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'
    unfinished = (len(regex) - len(regex.rstrip("\\"))) % 2
    if fault := "it ends with a lone backslash" if unfinished else fault_of(f"start: {terminal}"):
        raise MonokernelError(f"The regex cannot be enforced: {fault}.")
    return lark.define(terminal, "T{}")


def _sized(name: str, source: str) -> str:
    if len(source) > MAX_SOURCE[name]:
        raise MonokernelError(f"The {name} is too large: the limit is {MAX_SOURCE[name]:,} characters.")
    check_text(source)
    return source
