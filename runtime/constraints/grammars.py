"""What a reply may be, as a grammar for llguidance: free reasoning, and then its answer or its calls."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

from monokernel.runtime.chat.parsers.calls import binds_calls
from monokernel.runtime.constraints.answers import answer_of
from monokernel.runtime.constraints.lark import ANY, Lark, Piece, Rule, literal

if TYPE_CHECKING:
    from monokernel.loader.text.tokenizer import Tokenizer
    from monokernel.runtime.chat.parsers.forms import Form
    from monokernel.runtime.chat.parsers.stream import ReplyParser
    from monokernel.runtime.params import SamplingParams

#: A reader drops the line breaks around a tag, and templates put up to two.
_BREAKS = Rule(r"/\n{1,2}/?")


class Grammar(str):
    """Its source."""

    #: The text that the reply continues. It is the start of what the grammar describes, if it can be.
    begun = ""


def grammar_of(params: SamplingParams, parser: ReplyParser | None, tokenizer: Tokenizer) -> str | None:
    """None for a reply that is free. There is no parser for a reply to raw text."""
    shaped = any(value is not None for value in (params.json_schema, params.regex, params.grammar))
    if not (shaped or (parser and binds_calls(parser.offer))):
        return None
    lark = Lark(tokenizer, loose=bool(parser and parser.begun and shaped))
    answer = answer_of(params, lark) if shaped else None
    if parser is None:
        assert answer
        return lark.source(answer)
    if shaped:
        parser.confine()
    grammar = Grammar(lark.source(_after_reasoning(lark, parser, _body(lark, parser, answer))))
    grammar.begun = parser.begun
    return grammar


def _after_reasoning(lark: Lark, parser: ReplyParser, body: Rule) -> Rule:
    def after(ending: str) -> list[Piece]:
        return [lark.until(ending.strip(), tags=True), _BREAKS, body]

    if parser.think_ending:
        return lark.rule(after(parser.think_ending))
    if parser.may_think and (think := parser.format.think):
        return lark.either([[body], [think[0], *after(think[1])]])
    return body


def _body(lark: Lark, parser: ReplyParser, answer: Rule | None) -> Rule:
    family, offer = parser.format.family, parser.offer
    forms = family.forms if offer.functions else ()
    blocks = {form: form.write(lark, offer.functions, offer.parallel) for form in forms}
    cue = _maybe_token(lark, family.cue)
    first = [form for form in forms if not form.tag] or forms
    calls: list[list[Piece]] = [[*cue, form.tag, blocks[form]] for form in first]
    if offer.choice == "required":
        return lark.either(calls)
    opening, closing = ("", "") if parser.begun else family.answer
    if answer:
        return lark.either([*calls, [opening, answer, closing, *_maybe_token(lark, family.trailer)]])
    tagged = [form for form in forms if form.tag]
    text = lark.text([form.tag for form in tagged]) if tagged or opening else _no_call(lark, parser, first[0])
    choices: list[list[Piece]] = [[opening, text]]
    choices += ([opening, lark.until(form.tag, tags=True), blocks[form]] for form in tagged)
    if opening or not tagged:
        choices += calls
    if opening and all(family.aside):
        choices.append([family.aside[0], lark.until(family.aside[1]), lark.either(calls)])
    return lark.either(choices)


def _maybe_token(lark: Lark, tag: str) -> list[Piece]:
    return [lark.optional([tag])] if tag and lark.token_id(tag) else []


def _no_call(lark: Lark, parser: ReplyParser, form: Form) -> Rule:
    """Any text that does not start as a call does."""
    calls = ([form.opening, *form.write_call(lark, function)] for function in parser.offer.functions)
    heads = ("".join(map(str, takewhile(lambda piece: isinstance(piece, str), call))) for call in calls)
    return lark.define(f"{ANY} & ~(({' | '.join(map(literal, heads))}) {ANY})", "T{}")
