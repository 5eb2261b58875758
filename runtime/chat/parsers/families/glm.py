"""GLM's format. Up to 4.6 a line break follows the name, each key and each value.

<tool_call> NAME <arg_key> KEY </arg_key> <arg_value> VALUE </arg_value> ... </tool_call>
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.pairs import Tagged
from monokernel.runtime.chat.parsers.parts import Name


def _family(name: str, sign: str, gap: str) -> Family:
    arguments = Tagged("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", "</tool_call>")
    form = Form("<tool_call>", "", (Name(), gap, arguments), apart=gap)
    return Family(name, ("<tool_call>", sign), (form,), think=(f"{gap}<think>", "</think>"))


FAMILIES = (
    _family("GLM-4.6", "</arg_key>\n<arg_value>", "\n"),
    _family("GLM-4.7", "</arg_key><arg_value>", ""),
)
