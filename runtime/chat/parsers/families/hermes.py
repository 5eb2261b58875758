"""Hermes's format, which Qwen 2.5 and 3, SmolLM3, Granite 4 and many fine-tunes use.

<think> REASONING </think> ANSWER <tool_call> {"name": ..., "arguments": {...}} </tool_call>
"""

from dataclasses import replace

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall, Maybe

_FORM = Form("<tool_call>", "\n", (JsonCall(),), "\n</tool_call>", apart="\n")
_SLIPS = (
    Form("<tool_call>", "", (JsonCall(), Maybe(",")), "</tool_call>", between=""),
    Form("<tool_call>", "[", (JsonCall(),), "] </tool_call>", between=","),
    Form("<tool_call>", "```", (Maybe("json"), JsonCall()), "``` </tool_call>"),
    Form("<tool_call>", "<tool_call>", (JsonCall(), Maybe("</tool_call>")), "</tool_call>"),
    Form("", "```", (Maybe("json"), JsonCall(bare=True)), "```", alone=True),
)

HERMES = Family("Hermes", ("<tool_call>", "arguments"), (_FORM,), _SLIPS)
#: Some copies of SmolLM3's template show no call.
FAMILIES = (HERMES, replace(HERMES, signs=("SmolLM", "/no_think")))
