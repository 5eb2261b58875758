"""Tools and calls as text, for templates that leave the writing of them to their caller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from monokernel.loader.text.messages import as_json

CallStyle = Literal["hermes", "granite", "phi", "lfm"]

#: What only that family's templates spell.
_SIGNS: dict[CallStyle, str] = {"phi": "<|/tool|>", "granite": "<|tool_call|>", "lfm": "List of tools: "}


def call_style_of(source: str) -> CallStyle:
    return next((style for style, sign in _SIGNS.items() if sign in source), "hermes")


def calls_text(calls: Sequence[dict[str, Any]], style: CallStyle) -> str:
    """Calls, each a name and arguments, as a model of that family writes them."""
    match style:
        case "hermes":
            return "\n".join(f"<tool_call>\n{as_json(call)}\n</tool_call>" for call in calls)
        case "granite":
            return f"<|tool_call|>{as_json(calls)}"
        case "phi":
            return f"<|tool_call|>{as_json(calls)}<|/tool_call|>"
        case "lfm":
            return f"<|tool_call_start|>[{', '.join(map(_as_python, calls))}]<|tool_call_end|>"


def tools_text(functions: Sequence[dict[str, Any]], example_call: str) -> str:
    """An offer of tools, for the system text."""
    return (
        "You can call these tools, each given by its JSON schema:\n"
        + "\n".join(map(as_json, functions))
        + f"\n\nWrite calls in this form, and then wait for their results:\n{example_call}"
    )


def _as_python(call: dict[str, Any]) -> str:
    arguments = call["arguments"]
    if not isinstance(arguments, str):
        arguments = ", ".join(f"{name}={as_json(value)}" for name, value in arguments.items())
    return f"{call['name']}({arguments})"
