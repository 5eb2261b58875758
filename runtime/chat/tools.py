"""The tools that a reply is offered, and how it must use them."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from monokernel.errors import MonokernelError
from monokernel.loader.text.messages import normalise_tools


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    #: The JSON schema of its arguments.
    parameters: Mapping[str, Any]
    #: Whether its arguments keep to that schema even in a call that the model chose freely.
    strict: bool


@dataclass(frozen=True, slots=True)
class Offer:
    #: What the template is shown.
    schemas: list[dict[str, Any]] | None = None
    #: What the reply may call.
    functions: tuple[Function, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    #: Whether a constrained reply may hold several calls.
    parallel: bool = True

    @classmethod
    def of(cls, tools: Any, tool_choice: object = None, parallel: bool = True) -> Offer:
        """`tool_choice` is "auto", "none", "required" or a tool's name, which asks for one call of it."""
        schemas = normalise_tools(tools)
        functions = tuple(map(_function, schemas or ()))
        if tool_choice is None or tool_choice == "auto":
            return cls(schemas, functions, "auto", parallel)
        if tool_choice == "none":
            return cls(schemas, (), "none", parallel)
        if tool_choice == "required" and functions:
            return cls(schemas, functions, "required", parallel)
        if named := tuple(function for function in functions if function.name == tool_choice):
            return cls(schemas, named[:1], "required", False)
        raise MonokernelError(f"tool_choice {reprlib.repr(tool_choice)} asks for a tool that is not offered.")


def _function(schema: Mapping[str, Any]) -> Function:
    fields = schema.get("function", schema)
    fields = fields if isinstance(fields, Mapping) else {}
    return Function(str(fields.get("name")), fields.get("parameters") or {}, fields.get("strict") is True)
