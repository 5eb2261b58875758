"""GigaChat 3.1's format. GigaChat 3 calls in a message of its own, after the token that ends a reply.

<|function_call|> {"name": ..., "arguments": {...}}
"""

from monokernel.runtime.chat.parsers.forms import Family, Form
from monokernel.runtime.chat.parsers.parts import JsonCall

_V31 = Form("<|function_call|>", "", (JsonCall(),))

FAMILIES = (Family("GigaChat 3.1", (_V31.tag,), (_V31,)),)
