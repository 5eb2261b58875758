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
#: The recipient may come before either channel, or after it, or between two.
_LOOSE = (Name(), Maybe("<|channel|>"), Maybe("commentary"), Maybe("analysis"), *_TYPE, Maybe("code"), *_BODY)
_SLIPS = tuple(
    Form("", first + _TO, _LOOSE) for first in ("", "<|channel|>commentary", "<|channel|>analysis")
)

_THINK, _ANSWER = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
#: A header that the model begins, and drops for another.
_FALSE_STARTS = ("<|channel|>commentary", "<|channel|>commentary to=assistant")
_TYPED_ANSWERS = tuple(
    f"<|channel|>final{lead}{type}<|message|>"
    for lead in (" <|constrain|>", "<|constrain|>", " ")
    for type in ("json", "JSON")
)

FAMILIES = (
    Family(
        "Harmony",
        ("<|channel|>", "<|message|>"),
        _FORMS,
        _SLIPS,
        think=(_THINK, _NEXT),
        answer=(_ANSWER, ""),
        aside=("<|channel|>commentary<|message|>", _NEXT),
        think_slips=tuple(start + _THINK for start in _FALSE_STARTS),
        answer_slips=(*_TYPED_ANSWERS, *(start + _ANSWER for start in _FALSE_STARTS)),
        trailer="<|end|>",
    ),
)
