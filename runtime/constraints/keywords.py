"""Rewrites a JSON schema into the keywords that llguidance enforces, and refuses the others by name."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from monokernel.errors import MonokernelError

#: Levels of schemas in schemas, and the longest way through references that meets none twice.
MAX_DEPTH = 50
MAX_CHAIN = 200
MAX_SCHEMAS = 10_000
MAX_PROPERTIES = 1_000
#: The characters of keys, patterns and listed values, and one more for each.
MAX_CHARACTERS = 200_000
#: For minItems, maxItems and the like.
MAX_COUNT = 100_000

_ONE = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties")
_COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
#: llguidance takes no bound past 63 bits, and typed languages write those of int64 and double.
_WIDEST = 9 * 10**18
_PLAIN = (
    "type",
    "const",
    "enum",
    "required",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "multipleOf",
    "$ref",
)
_UNSUPPORTED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_CONSTRAINING = frozenset([*_ONE, *_LISTS, *_MAPS, *_COUNTS, *_BOUNDS, *_PLAIN, *_UNSUPPORTED])
_IDLE: tuple[object, ...] = (("uniqueItems", False), ("required", []), ("propertyNames", {"type": "string"}))
_COMBINING = ("anyOf", "oneOf", "allOf", "$ref")

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
#: pydantic's and OpenAPI's names for a string of any shape, and for the size of a number.
_FREE_FORMATS = (
    "binary",
    "password",
    "path",
    "file-path",
    "directory-path",
    "int32",
    "int64",
    "float",
    "double",
)
#: Each value of the second is one of the first.
_NARROWER = {
    "uri-reference": "uri",
    "iri": "uri",
    "url": "uri",
    "idn-email": "email",
    "ipvanyaddress": "ipv4",
}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
#: llguidance's dates give every year a 29 February.
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
#: How pydantic's pattern for a Decimal starts. It looks ahead, but a number may stand for that string.
_DECIMAL = "^(?!^[-+.]*$)"


class Unenforceable(Exception):
    """Its message completes the sentence "The schema cannot be enforced: ..."."""


def constraining(node: Any) -> dict[str, Any]:
    """Without descriptions, defaults and whatever else every value satisfies."""
    if not isinstance(node, Mapping):
        return {}
    return {
        key: value
        for key, value in node.items()
        if key in _CONSTRAINING
        and (key, value) not in _IDLE
        and not (key == "format" and value in _FREE_FORMATS)
    }


def resolve(root: Any, reference: Any) -> Any:
    """What a pointer such as #/$defs/Name points at, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or not re.match(r"#(/|$)", reference):
        return None
    for step in unquote(reference).split("/")[1:]:
        steps = dict(zip(map(str, range(len(root))), root, strict=True)) if isinstance(root, list) else root
        root = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, Mapping) else None
    return root


class Rewriter:
    """Makes one document, with only the definitions that it uses."""

    def __init__(self, root: Any, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._definitions: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self._objects: list[dict[str, Any]] = []
        self._merges = False
        self._schemas = self._characters = self._chain = 0
        #: Each `pattern`, with its place.
        self.patterns: list[tuple[str, Any]] = []

    def document(self, node: Any) -> dict[str, Any]:
        schema = self._schema(node, "#", 0)
        if schema is False:
            raise Unenforceable("no value satisfies it")
        if not self._merges:  # A model that may add keys of its own tends to, and they cannot be forced.
            for fields in self._objects:
                fields.setdefault("additionalProperties", False)
        definitions = {"$defs": self._definitions} if self._definitions else {}
        return ({} if schema is True else schema) | definitions

    def _schema(self, node: Any, path: str, depth: int) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, Mapping):
            raise Unenforceable(f"{path} must be a schema, not {reprlib.repr(node)}")
        self._schemas += 1
        self._chain += 1
        _limit(self._schemas, MAX_SCHEMAS, "too large", "schemas in all")
        _limit(depth, MAX_DEPTH, "too deep", "levels")
        _limit(self._chain, MAX_CHAIN, "too deep", "levels through references")
        fields = self._supported(node, path)
        for key, value in fields.items():
            here = f"{path}/{key}"
            if key in _LISTS and isinstance(value, list):
                fields[key] = [self._schema(item, f"{here}/{i}", depth + 1) for i, item in enumerate(value)]
            elif key in _MAPS and isinstance(value, Mapping):
                _limit(len(value), MAX_PROPERTIES, "too large", "properties in an object")
                self._count([*value], 0)
                fields[key] = {k: self._schema(item, f"{here}/{k}", depth + 1) for k, item in value.items()}
            elif key in _ONE:
                fields[key] = self._schema(value, here, depth + 1)
            elif key == "$ref":
                fields[key] = self._reference(value, path)
            elif key in _COUNTS and isinstance(value, int):
                _limit(value, MAX_COUNT, "too large", f"for {key}")
            elif key in _BOUNDS and isinstance(value, int | float) and value * _BOUNDS[key] > _WIDEST:
                fields[key] = _WIDEST * _BOUNDS[key]
            else:
                if key == "required" and isinstance(value, list):
                    _limit(len(value), MAX_PROPERTIES, "too large", "properties in an object")
                self._count(value, depth)
        self._note(fields, path)
        self._chain -= 1
        return fields

    def _supported(self, node: Mapping[str, Any], path: str) -> dict[str, Any]:
        """Its own keywords, with what pydantic writes put in other words."""
        fields = constraining(node)
        tag = (
            node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
        )
        if "oneOf" in fields and "anyOf" not in fields and (tag or not self._strict):
            fields["anyOf"] = fields.pop("oneOf")
            if tag:
                fields.setdefault("required", [tag])
        if isinstance(choices := fields.get("anyOf"), list):
            kept = [c for c in choices if not str(constraining(c).get("pattern")).startswith(_DECIMAL)]
            fields["anyOf"] = kept or choices
        if "propertyNames" in fields and fields.keys() <= {"type", "propertyNames", "additionalProperties"}:
            names = constraining(fields["propertyNames"])
            names = constraining(resolve(self._root, names["$ref"])) if names.keys() == {"$ref"} else names
            if names.keys() <= {"type", "enum"} and isinstance(keys := names.get("enum"), list):
                properties = dict.fromkeys(map(str, keys), fields.get("additionalProperties", True))
                fields = {"type": "object", "properties": properties, "additionalProperties": False}
        if "format" in fields:
            name = str(fields.pop("format"))
            if re.fullmatch("uuid[1-8]", name) and "pattern" not in fields:
                fields["pattern"] = _UUID % name[-1]
            elif _NARROWER.get(name, name) in _FORMATS:
                fields["format"] = _NARROWER.get(name, name)
                if name in ("date", "date-time"):
                    fields.setdefault("pattern", _REAL_DAY)
            elif self._strict and fields.get("type") not in ("integer", "number"):
                raise Unenforceable(f"the format {name[:80]!r} at {path} is not supported. Use a pattern")
        for key in [key for key in fields if key in _UNSUPPORTED]:
            if self._strict:
                raise Unenforceable(f"{key} at {path} is not supported. Leave it out")
            del fields[key]
        return fields

    def _reference(self, reference: Any, path: str) -> str:
        if (target := resolve(self._root, reference)) is None:
            raise Unenforceable(
                f"the $ref {reprlib.repr(reference)} at {path} points at no part of this schema. "
                "Write it as #/$defs/Name"
            )
        if reference not in self._names:
            name = self._names[reference] = (
                f"{len(self._names)}-" + re.sub(r"\W", "", reference, flags=re.A)[-40:]
            )
            self._definitions[name] = self._schema(target, reference, 0)
        return f"#/$defs/{self._names[reference]}"

    def _note(self, fields: dict[str, Any], path: str) -> None:
        if "pattern" in fields:
            self.patterns.append((path, fields["pattern"]))
        combining = sum(key in fields for key in _COMBINING)
        several = isinstance(fields.get("allOf"), list) and len(fields["allOf"]) > 1
        self._merges |= several or combining > 1 or bool(combining and "properties" in fields)
        listed, required = fields.get("properties"), fields.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            return
        complete = all(isinstance(key, str) and key in listed for key in required)
        if complete and fields.keys().isdisjoint(["patternProperties", "minProperties"]):
            self._objects.append(fields)

    def _count(self, value: Any, depth: int) -> None:
        self._characters += 1 + (len(value) if isinstance(value, str) else 0)
        _limit(self._characters, MAX_CHARACTERS, "too large", "characters of keys and values")
        _limit(depth, MAX_DEPTH, "too deep", "levels")
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        for item in value if isinstance(value, list | tuple) else ():
            self._count(item, depth + 1)


def _limit(count: int, most: int, fault: str, unit: str) -> None:
    if count > most:
        raise MonokernelError(f"The schema is {fault}: the limit is {most:,} {unit}. Simplify it.")
