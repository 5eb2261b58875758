"""Which family's format a model writes, and what else is read from it."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from monokernel.loader.model import Model
from monokernel.runtime.chat.parsers.families import all_families, hermes, llama, qwen_xml
from monokernel.runtime.chat.parsers.forms import Around, Family, Form

#: Models of every kind fall into these.
_COMMON = (hermes.HERMES, qwen_xml.QWEN_XML, llama.LLAMA)


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """A grammar makes a model write as `family` does. More is read than that."""

    family: Family
    #: False if the template shows no family's signs, and `family` is only a guess.
    known: bool
    #: The tags of reasoning, if the template has a place for it.
    think: Around | None
    #: The family itself, and then those that the model may borrow from.
    read: tuple[Family, ...]

    @classmethod
    def of(cls, template: str, markers: Collection[str]) -> ReplyFormat:
        """From the template's source, and the texts of the model's control tokens and tags."""
        fitting = [family for family in all_families() if all(sign in template for sign in family.signs)]
        own = max(fitting, key=lambda family: len("".join(family.signs)), default=hermes.HERMES)
        tags = set(markers) - {tag for family in _COMMON for tag in _tags(family)}
        by_token = [family for family in all_families() if not tags.isdisjoint(_tags(family))]
        read = tuple(dict.fromkeys([own, *_COMMON, *by_token]))
        shown = (family.think for family in read if any(tag.strip() in template for tag in family.think))
        return cls(own, bool(fitting), next(shown, None), read)

    @property
    def forms(self) -> list[tuple[Form, Family]]:
        return [(form, family) for family in self.read for form in (*family.forms, *family.slips)]

    @property
    def think_endings(self) -> dict[str, str]:
        """By the tag that opens the reasoning."""
        return {family.think[0].strip(): family.think[1] for family in reversed(self.read)}


_formats: WeakKeyDictionary[Model, ReplyFormat] = WeakKeyDictionary()
_warned: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()


def format_of(model: Model) -> ReplyFormat:
    if model not in _formats:
        source = model.template.tool_source if model.has_template else ""
        _formats[model] = ReplyFormat.of(source, model.tokenizer.vocabulary.markers)
    return _formats[model]


def warn_if_unknown(model: Model) -> None:
    """Once for each model."""
    if not format_of(model).known and model not in _warned:
        _warned[model] = True
        logging.getLogger("monokernel").warning(
            "The chat template of %s shows no format of tool calls that monokernel can parse, so its calls "
            "may come back as text. Set tool_choice to 'required' or a tool's name to force one that parses.",
            model.name,
        )


def _tags(family: Family) -> list[str]:
    return [*(form.tag for form in family.forms), family.think[0]]
