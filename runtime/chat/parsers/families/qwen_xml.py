"""The XML of Qwen3-Coder and Qwen3.5, which Nemotron 3, Step 3.5 and, with its own tags, Seed-OSS use.

<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> ... </function> </tool_call>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.pairs import Tagged
from monokernel.runtime.chat.parsers.parts import Maybe, Name

_ARGUMENTS = Tagged("<parameter=", ">\n", "\n</parameter>\n", "</function>")
_CALL = ("<function=", Name(), ">\n", _ARGUMENTS)
_SLIPS = (
    Form("<tool_call>", "", _CALL, "</tool_call>", between=""),
    Form("", "", (*_CALL, Maybe("</tool_call>"))),
)
_SEED_CALL = ("<function=", Name(), ">\n", Tagged("<parameter=", ">", "</parameter>\n", "</function>"))

QWEN_XML = Family(
    "Qwen XML",
    ("<tool_call>", "<function=", "<parameter="),
    (Form("<tool_call>", "\n", _CALL, "\n</tool_call>", apart="\n"),),
    _SLIPS,
)
_SEED = Family(
    "Seed-OSS",
    ("<seed:tool_call>",),
    (Form("<seed:tool_call>", "\n", _SEED_CALL, "\n</seed:tool_call>", apart="\n"),),
    think=("<seed:think>", "</seed:think>"),
)
FAMILIES = (QWEN_XML, _SEED)
