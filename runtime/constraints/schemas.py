"""A caller's JSON schema: what it says of a value, and the part of it that llguidance is given."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from monokernel.errors import MonokernelError
from monokernel.runtime.constraints.faults import fault_of
from monokernel.runtime.constraints.keywords import MAX_DEPTH, Rewriter, Unenforceable, constraining, resolve

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset([*_TYPES.values(), "null"])
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}


def type_name(value: object) -> str:
    return _TYPES.get(type(value), "null")


@dataclass(frozen=True, slots=True)
class Schema:
    """A place in a schema. Nothing has checked it, so reading it never fails; only `enforced` refuses."""

    node: Any
    #: What its references point into.
    root: Any
    #: The start of a sentence about it.
    subject: str
    #: If not, what cannot be enforced is left out.
    strict: bool

    @classmethod
    def of_answer(cls, schema: Any) -> Schema:
        return cls(schema, schema, "The JSON schema", True)

    @classmethod
    def of_arguments(cls, tool: str, parameters: Any, strict: bool) -> Schema:
        """They are an object, and a tool that lists no parameters takes none."""
        node = {**parameters, "type": "object"} if isinstance(parameters, Mapping) else parameters
        fields = constraining(node)
        if (
            not fields.get("properties")
            and fields.keys() <= {"type", "properties"}
            and node is not parameters
        ):
            node["additionalProperties"] = False
        return cls(node, node, f"The schema of the tool {tool[:80]}", strict)

    def inside(self, others: dict[str, Any], key: str) -> Schema:
        """An object that has it under `key`, after some other properties."""
        properties = {**others, key: self.node}
        return self._at({"type": "object", "properties": properties, "required": [*properties]})

    @property
    def types(self) -> frozenset[str]:
        """The types that a value may have, where an integer is a number."""
        return frozenset().union(*(_types(fields) for fields in self._branches()))

    @property
    def words(self) -> list[str]:
        """The strings that it lists, if it takes nothing else."""
        fields = self._fields
        words = fields.get("enum", [fields["const"]] if "const" in fields else [])
        plain = fields.keys() <= {"type", "enum"} or fields.keys() <= {"type", "const"}
        return words if plain and isinstance(words, list) and self.types == {"string"} else []

    @property
    def is_text(self) -> bool:
        """Whether it takes some `words`, or else every string and nothing else but null."""
        plain = all(fields.keys() == {"type"} for fields in self._branches())
        return bool(self.words) or (plain and self.types - {"null"} == {"string"})

    @property
    def is_open(self) -> bool:
        return self._fields.get("additionalProperties") is not False

    @property
    def items(self) -> Schema:
        return self._at(self._fields.get("items", True))

    def is_only(self, type: str, *keywords: str) -> bool:
        return self._fields.get("type") == type and self._fields.keys() <= {"type", *keywords}

    def under(self, key: str) -> Schema:
        """The schema of an object's property."""
        listed, others = self._fields.get("properties"), self._fields.get("additionalProperties")
        return self._at(listed[key] if isinstance(listed, Mapping) and key in listed else others or True)

    def properties(self) -> list[tuple[str, Schema, bool]]:
        """Each key with its schema, and whether it is required, for a format that is not JSON."""
        fields = self._fields
        if self.strict:
            self.enforced()
            if others := sorted(fields.keys() - _OF_OBJECTS):
                raise self._refusal(f"{others[0]} at its top does not fit this model's format of calls")
        listed, required = fields.get("properties"), fields.get("required")
        required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        keys = dict.fromkeys([*(listed if isinstance(listed, Mapping) else ()), *required])
        return [(key, self.under(key), key in required) for key in keys]

    def enforced(self) -> dict[str, Any]:
        """A schema that llguidance compiles, and whose every value is valid under this one."""
        rewriter = Rewriter(self.root, self.strict)
        try:
            schema = rewriter.document(self.node)
            if fault := _fault(schema):
                for path, pattern in rewriter.patterns:
                    if _fault({"type": "string", "pattern": pattern}):
                        raise Unenforceable(f"the pattern at {path} is not supported: {fault}")
                raise Unenforceable(fault)
        except Unenforceable as error:
            if self.strict:
                raise self._refusal(str(error)) from None
            return {"type": sorted(self.types or _ALL_TYPES)}
        return schema

    def admits(self, value: dict[str, Any]) -> bool:
        """Whether a grammar would let an object be written. That is stricter than being valid."""
        from llguidance import LLMatcher

        listed = self._fields.get("properties", ())
        ordered = {key: value[key] for key in listed if key in value} | value
        grammar = LLMatcher.grammar_from_json_schema(self.enforced())
        matcher = LLMatcher(_bytes(), grammar, log_level=0)
        text = json.dumps(ordered, ensure_ascii=False)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    @property
    def _fields(self) -> dict[str, Any]:
        """Its keywords that constrain, after following what is nothing but a reference."""
        fields = constraining(self.node)
        for _ in range(MAX_DEPTH):
            if isinstance(only := fields.get("allOf"), list) and len(only) == len(fields) == 1:
                fields = constraining(only[0])
            elif "$ref" in fields and (target := constraining(resolve(self.root, fields["$ref"]))):
                if not fields.items() <= (target | {"$ref": fields["$ref"]}).items():
                    break
                fields = target
            else:
                break
        return fields

    def _branches(self, depth: int = 0) -> list[dict[str, Any]]:
        fields = self._fields
        choices = next((fields[key] for key in ("anyOf", "oneOf") if fields.keys() == {key}), None)
        if not isinstance(choices, list) or depth == 2:
            return [fields]
        return [branch for choice in choices for branch in self._at(choice)._branches(depth + 1)]

    def _at(self, node: Any) -> Schema:
        return replace(self, node=node)

    def _refusal(self, cause: str) -> MonokernelError:
        return MonokernelError(f"{self.subject} cannot be enforced: {cause.rstrip('.')}.")


def _types(fields: Mapping[str, Any]) -> frozenset[str]:
    named = fields.get("type")
    names = [named] if isinstance(named, str) else named if isinstance(named, list) else _ALL_TYPES
    types = frozenset("number" if name == "integer" else str(name) for name in names) & _ALL_TYPES
    values = [fields["const"]] if "const" in fields else fields.get("enum")
    return types & {*map(type_name, values)} if isinstance(values, list) else types


def _fault(schema: dict[str, Any]) -> str:
    return fault_of(f"start: %json {json.dumps(schema)}")


@cache
def _bytes() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
