"""gpt-oss's format, Harmony. A reply is several messages, and a header says what each is.

<|channel|>analysis<|message|> REASONING <|end|><|start|>assistant<|channel|>final<|message|> ANSWER
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|> {...}      as the model writes a call
 to=functions.NAME<|channel|>commentary json<|message|> {...}                   as the template does
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonArguments, Maybe, Name

_NEXT = "<|end|><|start|>assistant"
_TO, _BODY = " to=functions.", ("<|message|>", JsonArguments())
_TYPE = (Maybe(" <|constrain|>"), Maybe("json"))

_FORMS = (
    Form("", "<|channel|>commentary" + _TO, (Name(), *_TYPE, *_BODY)),
    Form("", _TO, (Name(), "<|channel|>commentary", Maybe(" json"), *_BODY)),
)
_SLIPS = (
    Form("", _TO, (Name(), "<|channel|>", Maybe("commentary"), Maybe("analysis"), *_TYPE, *_BODY)),
    Form("", "<|channel|>analysis" + _TO, (Name(), *_TYPE, Maybe("code"), *_BODY)),
)

FAMILIES = (
    Family(
        "Harmony",
        ("<|channel|>", "<|message|>"),
        _FORMS,
        _SLIPS,
        think=("<|channel|>analysis<|message|>", _NEXT),
        answer=("<|channel|>final<|message|>", ""),
        aside=("<|channel|>commentary<|message|>", _NEXT),
        trailer="<|end|>",
    ),
)
