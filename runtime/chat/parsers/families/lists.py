"""Families that put a JSON list of calls between tags of their own.

<TOOLCALL> [{"name": ..., "arguments": {...}}, ...] </TOOLCALL>            Nemotron Nano 2
<tool_calls> [{"name": ..., "arguments": {...}}, ...] </tool_calls>        Apriel
<|tools_prefix|> [{NAME: {...}}, ...] <|tools_suffix|>                     Apertus
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonArguments, JsonCall, Name

_NEMOTRON = Form("<TOOLCALL>", "[", (JsonCall(),), "]</TOOLCALL>", between=", ")
_APRIEL = Form("<tool_calls>", "[", (JsonCall(id="[a-zA-Z0-9_-]{1,40}"),), "]</tool_calls>", between=", ")
_APERTUS = Form(
    "<|tools_prefix|>", "[", ('{"', Name(), '": ', JsonArguments(), "}"), "]<|tools_suffix|>", between=", "
)

FAMILIES = (
    Family("Nemotron 2", (_NEMOTRON.tag,), (_NEMOTRON,)),
    Family(
        "Apriel",
        (_APRIEL.tag, "[BEGIN FINAL RESPONSE]"),
        (_APRIEL,),
        think=("Here are my reasoning steps:", "\n[BEGIN FINAL RESPONSE]\n"),
        aside=("", "[END FINAL RESPONSE]"),
    ),
    Family("Apertus", (_APERTUS.tag,), (_APERTUS,), think=("<|inner_prefix|>", "<|inner_suffix|>")),
)
