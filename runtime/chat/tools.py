"""The tools that a reply is offered, and how it must use them."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from monokernel.errors import MonokernelError
from monokernel.loader.text import bulk
from monokernel.loader.text.messages import normalise_tools
from monokernel.runtime import checks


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
        checks.flag("parallel_tool_calls", parallel)
        schemas = schemas_of(tools)
        functions = tuple(map(_function, schemas or ()))
        if not isinstance(tool_choice, str | None):
            raise MonokernelError(
                "tool_choice must be 'auto', 'none', 'required' or a tool's name, "
                f"not {reprlib.repr(tool_choice)}."
            )
        if tool_choice is None or tool_choice == "auto":
            return cls(schemas, functions, "auto", parallel)
        if tool_choice == "none":
            return cls(schemas, (), "none", parallel)
        if tool_choice == "required" and functions:
            return cls(schemas, functions, "required", parallel)
        if named := tuple(function for function in functions if function.name == tool_choice):
            return cls(schemas, named[:1], "required", False)
        names = [function.name for function in functions]
        remedy = f"Name one of {reprlib.repr(names)}" if names else "Give tools"
        raise MonokernelError(
            f"tool_choice {reprlib.repr(tool_choice)} asks for a tool that is not offered. {remedy}."
        )


def schemas_of(tools: Any) -> list[dict[str, Any]] | None:
    """A caller's tools as JSON schemas, or None for none. Each is a schema, a function or a model."""
    if tools is None:
        return None
    if listed := isinstance(tools, Sequence) and not isinstance(tools, str | bytes):
        bulk.check_count(len(tools), bulk.MAX_TOOLS, "tools")
    if not listed or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise MonokernelError(
            "Tools must be a list of JSON schemas (each a dict), functions or pydantic models, "
            f"not {reprlib.repr(tools)}."
        )
    if all(isinstance(tool, Mapping) for tool in tools):
        return normalise_tools(tools)
    from monokernel.runtime.schemas import tool_of

    schemas = [tool if isinstance(tool, Mapping) else tool_of(tool) for tool in tools]
    ((name, count),) = Counter(_function(schema).name for schema in schemas).most_common(1)
    if count > 1:
        raise MonokernelError(f"{count} tools are named {name}, so a call could mean either. Rename one.")
    return normalise_tools(schemas)


def _function(schema: Mapping[str, Any]) -> Function:
    fields = schema.get("function", schema)
    fields = fields if isinstance(fields, Mapping) else {}
    return Function(str(fields.get("name")), fields.get("parameters") or {}, fields.get("strict") is True)
