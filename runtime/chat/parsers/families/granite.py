"""Granite 3's format. Granite 4 writes as Hermes does.

<think> REASONING </think> <response> ANSWER </response>
<|tool_call|> [{"name": ..., "arguments": {...}}, ...]
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall

_FORM = Form("<|tool_call|>", "[", (JsonCall(),), "]", between=", ")

FAMILIES = (Family("Granite 3", ("<|tool_call|>",), (_FORM,), aside=("<response>", "</response>")),)
