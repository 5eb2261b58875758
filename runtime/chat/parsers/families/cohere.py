"""The formats of Cohere's Command R7B and Command R+.

<|START_ACTION|> [{"tool_call_id": "0", "tool_name": ..., "parameters": {...}}, ...] <|END_ACTION|>
Action: ```json [{"tool_name": ..., "parameters": {...}}, ...] ```
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall

_NUMBERED = JsonCall("tool_name", "parameters", number="tool_call_id")
_R7B = Form("<|START_ACTION|>", "[\n    ", (_NUMBERED,), "\n]<|END_ACTION|>", between=",\n    ")
_PLUS = Form(
    "Action:", "\n```json\n[\n    ", (JsonCall("tool_name", "parameters"),), "\n]\n```", between=",\n    "
)

FAMILIES = (
    Family(
        "Command R7B",
        ("<|CHATBOT_TOKEN|>", _R7B.tag),
        (_R7B,),
        think=("<|START_THINKING|>", "<|END_THINKING|>"),
        answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    Family("Command R+", ("<|CHATBOT_TOKEN|>", "Action:"), (_PLUS,)),
)
