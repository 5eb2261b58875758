"""Writes a grammar of characters in Lark, by choosing its terminals.

llguidance's lexer is greedy and never goes back, but masks are quick only inside a terminal. So a terminal is
as long as it can be, and a grammar with no recursion is a single one. Only an end that would swallow what
follows it is left to the parser, a character at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from operator import or_

from monokernel.errors import MonokernelError
from monokernel.runtime.constraints.keywords import MAX_CHAIN
from monokernel.runtime.constraints.lark import Lark, Rule

#: A set of characters has a bit for each of ASCII, and this one for all the others.
BEYOND_ASCII = 1 << 128
#: Each carries what is known once more round the recursion. Too few would never allow a wrong text.
_PASSES = 6


@dataclass(slots=True, eq=False)
class Item:
    """Either Lark's own `text`, or `choices` of sequences that come `least` to `most` times."""

    text: str = ""
    choices: list[list[Item]] = field(default_factory=list)
    least: int = 1
    most: int | None = 1
    #: Whether it may stand in a terminal, which has no recursion and no token.
    regular: bool = False
    nullable: bool = False
    #: The characters that may start it, lengthen it once it is whole, and follow it.
    first: int = 0
    more: int = 0
    follow: int = 0


def characters(low: int, high: int) -> int:
    return (1 << min(high, 128) + 1) - (1 << min(low, 128))


def write(root: Item, lark: Lark) -> Rule:
    groups: list[Item] = []
    _visit(root, groups, set(), 0)
    for _ in range(_PASSES):
        for group in groups:
            _describe(group)
    for _ in range(_PASSES):
        for group in reversed(groups):
            for choice in () if group.regular else group.choices:
                for item, follow in _followed(choice, _after_one(group, group.follow)):
                    item.follow |= follow
    return Rule(_Writer(lark).item(root, 0))


def _visit(group: Item, done: list[Item], seen: set[Item], depth: int) -> None:
    """List the groups, each after those that it holds. One that meets itself on the way is not regular."""
    if group.text or group in seen:
        return
    if depth > MAX_CHAIN:
        raise MonokernelError(
            f"The grammar is too deep: the limit is {MAX_CHAIN} levels of rules and groups."
        )
    seen.add(group)
    items = [item for choice in group.choices for item in choice]
    for item in items:
        _visit(item, done, seen, depth + 1)
    group.regular = all(item.regular for item in items)
    done.append(group)


def _describe(group: Item) -> None:
    group.nullable = not group.least or any(all(item.nullable for item in choice) for choice in group.choices)
    group.first = reduce(or_, (item.first for choice in group.choices for item in _reached(choice)), 0)
    repeats = group.nullable or group.least != group.most
    group.more = reduce(or_, map(_more, group.choices), group.first if repeats else 0)


def _reached(items: Sequence[Item]) -> Iterator[Item]:
    """Those up to the first that cannot be empty."""
    for item in items:
        yield item
        if not item.nullable:
            return


def _more(items: Sequence[Item]) -> int:
    return reduce(or_, (item.more for item in _reached(items[::-1])), 0)


def _after_one(group: Item, follow: int) -> int:
    return follow if group.most == 1 else follow | group.first


def _followed(items: Sequence[Item], follow: int) -> list[tuple[Item, int]]:
    pairs = []
    for item in reversed(items):
        pairs.append((item, follow))
        follow = item.first | (follow if item.nullable else 0)
    return pairs[::-1]


class _Writer:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._rules: dict[tuple[Item, int], str] = {}
        self._terminals: dict[Item, str] = {}

    def item(self, item: Item, follow: int) -> str:
        if item.text or (item.regular and not _swallows(item.more, follow)):
            return self._terminal(item)
        follow = follow if item.regular else item.follow
        if (item, follow) not in self._rules:
            name = self._rules[item, follow] = f"g{len(self._rules)}"
            choices = []
            for choice in item.choices:
                choices.append(self._sequence(choice, _after_one(item, follow)))
            self._lark.add(f"{name}: {_counted(choices, item)}")
        return self._rules[item, follow]

    def _sequence(self, items: list[Item], follow: int) -> str:
        written = []
        for regular, group in groupby(_followed(items, follow), lambda pair: pair[0].regular):
            pairs, rest = list(group), []
            run = [item for item, _ in pairs]
            while run and not (regular and not _swallows(_more(run), pairs[len(run) - 1][1])):
                run.pop()
                rest.append(self.item(*pairs[len(run)]))
            if run:
                written.append(str(self._lark.define(" ".join(map(self._terminal, run)), "T{}")))
            written += reversed(rest)
        return " ".join(written)

    def _terminal(self, item: Item) -> str:
        if not item.text and item not in self._terminals:
            choices = [" ".join(map(self._terminal, choice)) for choice in item.choices]
            self._terminals[item] = str(self._lark.define(_counted(choices, item), "T{}"))
        return item.text or self._terminals[item]


def _swallows(more: int, follow: int) -> bool:
    """A run of almost any characters stays a terminal all the same: the parser would be too slow for it."""
    return bool(more & follow) and not more & BEYOND_ASCII


def _counted(choices: list[str], group: Item) -> str:
    body = " | ".join(choice or '""' for choice in choices)
    if group.least == group.most == 1:
        return body
    return '""' if group.most == 0 else f"({body}){{{group.least},{group.most or ''}}}"
