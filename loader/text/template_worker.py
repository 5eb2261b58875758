"""The process that renders chat templates, as Hugging Face transformers does.

A template is a program that arrives with a download. Jinja's sandbox keeps it from Python's
internals, but not from looping for ever or filling memory, so it runs here, under limits that the
operating system enforces. A request is a line of JSON. So is an answer, but the bytes of a text
follow it as they are. This file imports nothing of the package, which keeps its start short.
"""

from __future__ import annotations

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Rendering:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        #: Jinja judges an attribute by its name and its object's type: whether it is safe, and changes it.
        self.verdicts: dict[tuple[type, str], tuple[bool, bool]] = {}

    @cached_property
    def given(self) -> set[int]:
        """The identities of the caller's lists and dicts."""
        found, left = set(), list(self._variables.values())
        while left:
            if isinstance(value := left.pop(), list | dict):
                found.add(id(value))
                left += value.values() if isinstance(value, dict) else value
        return found


class _RefusalError(Exception):
    """The template called `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}` marks what a model is trained on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(SandboxedEnvironment):
    """A sandbox in which a template may change only the lists and dicts that it made.

    It spares the repeated checks in which a loop over messages would spend most of its time.
    """

    rendering: _Rendering

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        verdicts = self.rendering.verdicts
        if (key := (type(obj), attr)) not in verdicts:
            verdicts[key] = super().is_safe_attribute(obj, attr, value), modifies_known_mutable(obj, attr)
        safe, changes = verdicts[key]
        return safe and not (changes and id(obj) in self.rendering.given)


class _Lenient(_Environment):
    """Lets `+` join a text to what a schema has in a text's place: nothing, a number or a list.

    Templates take each description to be there, and each default to be a text. It is slower, so it renders
    only what has failed without it.
    """

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            return _as_text(left) + _as_text(right)
        return left + right


def _as_text(value: Any) -> Any:
    if value is None or isinstance(value, Undefined):
        return ""
    return _tojson(value) if isinstance(value, int | float | list) else value


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    value = list(value) if isinstance(value, Iterator) else value  # What `map` and `select` give.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(source: str, kind: type[_Environment]) -> tuple[Template, list[str]]:
    extensions = [_Generation, "jinja2.ext.loopcontrols", "jinja2.ext.do"]
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source), sorted(meta.find_undeclared_variables(environment.parse(source)))


def _render(source: str, variables: dict[str, Any]) -> str:
    _Environment.rendering = _Rendering(variables)
    today = {"datetime": datetime.now().strftime("%b %d %Y")}  # FireFunction expects it of its caller.
    try:
        return _compile(source, _Environment)[0].render(today | variables)
    except (TypeError, UndefinedError):
        return _compile(source, _Lenient)[0].render(today | variables)


def _answer(request: dict[str, Any], max_characters: int) -> dict[str, Any]:
    """The names that the template reads if there are no variables, else its text."""
    try:
        if request["variables"] is None:
            return {"names": _compile(request["source"], _Environment)[1]}
        text = _render(request["source"], request["variables"])
    except _RefusalError as refusal:
        return {"error": f"refuses this conversation: {str(refusal)[:500]}"}
    except TemplateSyntaxError as error:
        return {"error": f"has a syntax error on line {error.lineno}: {str(error.message)[:500]}"}
    except MemoryError:
        return {"error": "ran past its memory limit"}
    except Exception as error:
        return {"error": f"failed with {type(error).__name__}: {str(error)[:500]}"}
    if len(text) > max_characters:
        return {"error": f"wrote {len(text):,} characters, and the limit is {max_characters:,}"}
    return {"text": text}


def _serve(seconds: float, memory: int, max_characters: int) -> None:
    with suppress(ValueError, OSError):  # A tighter limit is in force already.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    # SIGPROF's default action ends the process, even in the middle of one long operation in C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = _answer(json.loads(line), max_characters)
        text = answer.pop("text", "").encode(errors="surrogatepass")
        sys.stdout.buffer.write(json.dumps(answer | {"bytes": len(text)}).encode() + b"\n" + text)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(*map(json.loads, sys.argv[1:]))
