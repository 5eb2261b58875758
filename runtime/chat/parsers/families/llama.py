"""Llama 3's format. With no tag to mark it, only an object that names an offered tool is a call.

{"name": ..., "parameters": {...}}; {"name": ..., "parameters": {...}}
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall

_FORM = Form("", "", (JsonCall(arguments="parameters", bare=True),))

LLAMA = Family("Llama 3", ("<|start_header_id|>", '"parameters"'), (_FORM,), cue="<|python_tag|>")
FAMILIES = (LLAMA,)
