"""Python's types and functions as JSON schemas. It loads pydantic, so import it only when one is met."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import (
    ConfigDict,
    Field,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema

from monokernel.errors import MonokernelError


class _Schemas(GenerateJsonSchema):
    """Leaves out, without a word, a default that JSON cannot spell."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        result = super().default_schema(schema)
        if isinstance(default := result.get("default"), float) and not math.isfinite(default):
            del result["default"]
        return result


class _ForPrompts(_Schemas):
    def field_title_should_be_set(self, schema: object) -> bool:
        """A title repeats its field's name, and every request would pay for its tokens."""
        return False


def schema_of(kind: Any) -> dict[str, Any]:
    """The schema of a pydantic model, or of any other type that pydantic knows."""
    with _explained(f"json_schema cannot be {kind!r}"):
        return TypeAdapter(kind).json_schema(schema_generator=_Schemas)


def tool_of(source: Callable[..., Any]) -> dict[str, Any]:
    """A function or a pydantic model as a tool in OpenAI's form."""
    named = source
    while isinstance(named, functools.partial):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    if name == "<lambda>":
        raise MonokernelError("A lambda has no name for the model to call it by. Write the tool with def.")
    with _explained(f"{name} cannot be a tool"):
        description, parameters = (
            _of_class(source) if isinstance(source, type) else _of_function(source, named)
        )
    parameters.pop("title", None)
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _of_class(kind: type) -> tuple[str, dict[str, Any]]:
    schema = TypeAdapter(kind).json_schema(schema_generator=_ForPrompts)
    if reference := schema.pop("$ref", None):  # The model holds itself. Templates read the top level only.
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    if schema.get("type") != "object":
        raise TypeError("it has no fields to be the arguments")
    return schema.pop("description", ""), schema


def _of_function(function: Callable[..., Any], named: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """`named` is what a partial wraps. The arguments that the partial fixes are not the model's to give."""
    code = inspect.unwrap(named)
    code = code if inspect.isroutine(code) else type(code).__call__
    fixed = getattr(function, "keywords", ()) if isinstance(function, functools.partial) else ()
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in fixed]
    for each in parameters:
        if each.kind == each.POSITIONAL_ONLY:
            raise TypeError(f"a call names its arguments, but {each.name} is positional only")
    # The result's type is left out: it need be no JSON, nor even be imported.
    annotations = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    scope = getattr(code, "__globals__", {})
    types = get_type_hints(SimpleNamespace(__annotations__=annotations), scope, include_extras=True)

    # Through aliases, an argument may have a name that pydantic keeps for itself, such as `json` or `_id`.
    fields: dict[str, Any] = {
        f"field{index}": (
            Annotated[types.get(each.name, Any), Field(alias=each.name)],
            ... if each.default is each.empty else each.default,
        )
        for index, each in enumerate(parameters)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    takes_more = any(each.kind == each.VAR_KEYWORD for each in parameters)
    config = ConfigDict(extra="allow" if takes_more else "forbid")
    schema = create_model("Arguments", __config__=config, **fields).model_json_schema(
        schema_generator=_ForPrompts
    )

    parsed = docstring_parser.parse(inspect.getdoc(named) or "")
    for documented in parsed.params:
        if documented.description and documented.arg_name in schema["properties"]:
            schema["properties"][documented.arg_name].setdefault("description", documented.description)
    return (parsed.description or "").strip(), schema


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
        raise MonokernelError(f"{what}: {cause}. Change its types, or give its JSON schema.") from error
