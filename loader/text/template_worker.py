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
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
#: Jinja judges an attribute by its name and its object's type. These are its verdicts in this rendering.
_verdicts: dict[tuple[type, str], bool] = {}


class _RefusalError(Exception):
    """The template called `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}` marks what a model is trained on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    """The same sandbox, less the repeated checks in which a loop over messages spends most of its time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in _verdicts:
            _verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return _verdicts[key]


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
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> tuple[Template, list[str]]:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source), sorted(meta.find_undeclared_variables(environment.parse(source)))


def _answer(request: dict[str, Any], max_characters: int) -> dict[str, Any]:
    """The names that the template reads if there are no variables, else its text."""
    try:
        template, names = _compile(request["source"])
        if request["variables"] is None:
            return {"names": names}
        _verdicts.clear()
        text = template.render(request["variables"])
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
