"""Functionary's formats. In 3.2 the prompt ends with the first >>>.

<function=NAME> {...} </function>          3.1
>>>all ANSWER >>>NAME {...}                3.2
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonArguments, Name

_V31 = Form("<function=", "", (Name(), ">", JsonArguments()), "</function>", apart="")
_CALL = (Name(), "\n", JsonArguments())
_V32 = (Form("", "", _CALL, between=">>>"), Form(">>>", "", _CALL, apart=""))

FAMILIES = (
    Family("Functionary 3.1", ("<|start_header_id|>", "<function=", "</function>"), (_V31,)),
    Family("Functionary 3.2", ("<|start_header_id|>", ">>>all"), _V32, answer=("all\n", "")),
)
