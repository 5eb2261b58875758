"""DeepSeek's formats. Each is a block of calls; these are one call of each.

<｜tool▁call▁begin｜> function <｜tool▁sep｜> NAME ```json {...} ``` <｜tool▁call▁end｜>    R1
<｜tool▁call▁begin｜> NAME <｜tool▁sep｜> {...} <｜tool▁call▁end｜>                       V3.1
<｜DSML｜invoke name="NAME"> <｜DSML｜parameter name="KEY" string="true"> VALUE ...      V3.2
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.pairs import Tagged
from monokernel.runtime.chat.parsers.parts import JsonArguments, Name

_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_TAG, _CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

_R1_CALL = (f"{_BEGIN}function{_SEP}", Name(), "\n```json\n", JsonArguments(), f"\n```{_END}")
_R1 = Form(_TAG, "", _R1_CALL, _CLOSING, between="\n")
_V31 = Form(_TAG, "", (_BEGIN, Name(), _SEP, JsonArguments(), _END), _CLOSING, between="")

_ARGUMENTS = Tagged(
    '<｜DSML｜parameter name="',
    '" string="true">',
    "</｜DSML｜parameter>\n",
    "</｜DSML｜invoke>",
    after_json_key='" string="false">',
)
_V32_CALL = ('\n<｜DSML｜invoke name="', Name(), '">\n', _ARGUMENTS)
_V32 = Form("<｜DSML｜function_calls>", "", _V32_CALL, "\n</｜DSML｜function_calls>", between="")

FAMILIES = (
    Family("DeepSeek R1", (_TAG, "```json"), (_R1,)),
    Family("DeepSeek V3.1", (_TAG,), (_V31,)),
    Family("DeepSeek V3.2", ("｜DSML｜",), (_V32,)),
)
