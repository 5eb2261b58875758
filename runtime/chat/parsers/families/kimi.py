"""Kimi K2's format. In a section of calls, each is:

<|tool_call_begin|> functions.NAME:NUMBER <|tool_call_argument_begin|> {...} <|tool_call_end|>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import Id, JsonArguments, Maybe, Name

_HEAD = ("<|tool_call_begin|>", Maybe("functions."), Name(), ":", Id("[0-9]{1,4}"))
_CALL = (*_HEAD, "<|tool_call_argument_begin|>", JsonArguments(), "<|tool_call_end|>")
_FORM = Form("<|tool_calls_section_begin|>", "", _CALL, "<|tool_calls_section_end|>", between="")

FAMILIES = (Family("Kimi K2", (_FORM.tag,), (_FORM,)),)
