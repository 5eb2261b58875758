"""Solar Open's format. As in Harmony, a reply is several messages.

<|think|> REASONING <|end|><|begin|>assistant<|content|> ANSWER
<|tool_calls|> <|tool_call:begin|> ID <|tool_call:name|> NAME <|tool_call:args|> {...} <|tool_call:end|>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import Id, JsonArguments, Name

_NEXT = "<|end|><|begin|>assistant"
_HEAD = ("<|tool_call:begin|>", Id("[a-z0-9]{1,32}"), "<|tool_call:name|>", Name())
_FORM = Form(
    "<|tool_calls|>", "", (*_HEAD, "<|tool_call:args|>", JsonArguments(), "<|tool_call:end|>"), between=""
)

FAMILIES = (
    Family(
        "Solar",
        ("<|tool_call:begin|>",),
        (_FORM,),
        think=("<|think|>", _NEXT),
        answer=("<|content|>", ""),
        aside=("<|content|>", _NEXT),
        trailer="<|end|>",
    ),
)
