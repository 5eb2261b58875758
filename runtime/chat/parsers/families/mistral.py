"""Mistral's formats.

[THINK] REASONING [/THINK] ANSWER [TOOL_CALLS] NAME [ARGS] {...}      Ministral 3, Devstral
[TOOL_CALLS] NAME [CALL_ID] ID [ARGS] {...}                           Mistral Small 3.2
[TOOL_CALLS] [{"name": ..., "arguments": {...}, "id": ID}, ...]       Mistral Nemo
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import Id, JsonArguments, JsonCall, Name

_TAG, _ID = "[TOOL_CALLS]", "[a-zA-Z0-9]{9}"
_FORMS = {
    "[ARGS]": Form(_TAG, "", (Name(), "[ARGS]", JsonArguments()), apart=""),
    "[CALL_ID]": Form(_TAG, "", (Name(), "[CALL_ID]", Id(_ID), "[ARGS]", JsonArguments()), apart=""),
    "": Form(_TAG, "[", (JsonCall(id=_ID),), "]", between=", "),
}

FAMILIES = tuple(
    Family(
        "Mistral", (_TAG, sign), (form,), tuple(_FORMS.values()), think=("[THINK]", "[/THINK]"), id_length=9
    )
    for sign, form in _FORMS.items()
)
