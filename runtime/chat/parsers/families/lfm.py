"""LFM2's format: a list of calls in Python.

<|tool_call_start|> [NAME(KEY="TEXT", KEY=[1, 2]), ...] <|tool_call_end|>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.pairs import Keywords
from monokernel.runtime.chat.parsers.parts import Name

_CALL = (Name(), Keywords("(", "=", ", ", ")"))
_FORM = Form("<|tool_call_start|>", "[", _CALL, "]<|tool_call_end|>", between=", ")
_UNTAGGED = Form("", "[", _CALL, "]", between=", ")

FAMILIES = (Family("LFM2", ("List of tools: ",), (_FORM,), (_UNTAGGED,)),)
