"""MiniMax-M2's format.

<minimax:tool_call> <invoke name="NAME"> <parameter name="KEY"> VALUE </parameter> ... </invoke> ...
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.pairs import Tagged
from monokernel.runtime.chat.parsers.parts import Name

_CALL = ('\n<invoke name="', Name(), '">\n', Tagged('<parameter name="', '">', "</parameter>\n", "</invoke>"))
_FORM = Form("<minimax:tool_call>", "", _CALL, "\n</minimax:tool_call>", between="")

FAMILIES = (Family("MiniMax", ("<minimax:tool_call>",), (_FORM,)),)
