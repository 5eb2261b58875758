"""Phi-4-mini's format. Its template has a place for tools, but shows no call.

<|tool_call|> [{"name": ..., "arguments": {...}}, ...] <|/tool_call|>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall

_FORM = Form("<|tool_call|>", "[", (JsonCall(),), "]<|/tool_call|>", between=", ")
#: Microsoft's prompt for calls asks for this, which is FireFunction's.
_FUNCTOOLS = Form("functools[", "", (JsonCall(),), "]", between=", ")

FAMILIES = (
    Family("Phi-4", ("<|tool|>", "<|/tool|>"), (_FORM,), (_FUNCTOOLS,)),
    Family("FireFunction", (_FUNCTOOLS.tag,), (_FUNCTOOLS,)),
)
