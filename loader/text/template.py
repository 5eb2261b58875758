"""Chat templates: a conversation to token ids, with control tokens from the template alone."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.loader.gguf.metadata import Metadata
from monokernel.loader.text import sandbox
from monokernel.loader.text.messages import (
    Message,
    Think,
    Tool,
    check_think,
    normalise_args,
    normalise_messages,
    normalise_tools,
)
from monokernel.loader.text.tokenizer import Tokenizer, check_text
from monokernel.loader.text.vocabulary import REPLY_TAGS

_REPLY_TAG = re.compile(f"({'|'.join(map(re.escape, REPLY_TAGS))})")
#: Rare ideographs: no filter changes their case, strips them or, in `repr`, escapes them.
_STAND_INS = range(0x20000, 0x2A6D7)
_OVERRIDE = "--chat-template (chat_template= in Python)"


class ChatTemplate:
    """A Jinja chat template bound to a tokenizer. Threads may share one."""

    def __init__(self, source: str, tokenizer: Tokenizer, *, tool_source: str | None = None) -> None:
        """`tool_source` is a second template that some models keep for conversations with tools."""
        self.source = source
        self.tool_source = tool_source or source
        self._tokenizer = tokenizer
        self._keys = {_key_character(marker) for marker in tokenizer.vocabulary.markers}
        with _explained():
            self.supports_thinking = not {"enable_thinking", "thinking"}.isdisjoint(
                sandbox.variables_read(source)
            )
            self.supports_tools = "tools" in sandbox.variables_read(self.tool_source)

    @classmethod
    def of_model(cls, metadata: Metadata, tokenizer: Tokenizer, override: str | None) -> ChatTemplate:
        if override is not None:
            if not isinstance(override, str) or not re.search(r"\{[{%]", override):
                raise MonokernelError(f"{override!r:.80} is no chat template. Give the Jinja text itself.")
            return cls(override, tokenizer)
        if source := metadata.text("tokenizer.chat_template", ""):
            return cls(source, tokenizer, tool_source=metadata.text("tokenizer.chat_template.tool_use", ""))
        raise MonokernelError(
            f"{metadata.source} has no chat template. "
            f"Give it a template with {_OVERRIDE}, or raw text with generate --raw."
        )

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: Think = None,
        args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt as text, for reading. Only `encode` can tell a marker from text that spells one."""
        text, disguise = self._render(
            messages, tools, think, args, add_generation_prompt, continue_final_message
        )
        return disguise.remove(text)

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: Think = None,
        args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The prompt's ids, with one BOS if the model wants it. With `think=None` the template decides.

        With `continue_final_message` it ends right after the text of the last message, an assistant's.
        """
        parts = self.parts(
            messages,
            tools=tools,
            think=think,
            args=args,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._tokenizer.with_bos(self._tokenizer.encode_parts(parts))

    def encode_after_reply(
        self, messages: Sequence[Message], *, system: str | None, **options: Any
    ) -> list[int]:
        """The ids that follow a reply's own: its end, then `messages`, then the start of the next reply.

        The template sees a stand-in for the past, which it thus cannot rewrite, and which costs nothing.
        """
        mark = f"reply{secrets.token_hex(16)}"
        past = [] if system is None else [{"role": "system", "content": system}]
        past += [{"role": "user", "content": "."}, {"role": "assistant", "content": mark}]
        parts = self.parts([*past, *messages], **options)
        for index, part in enumerate(parts):
            if isinstance(part, str) and mark in part:
                rest = self._tokenizer.encode_rest(part.partition(mark)[2])
                return rest + self._tokenizer.encode_parts(parts[index + 1 :])
        raise MonokernelError(
            "This chat template leaves earlier replies out, so it cannot go on from one. "
            f"Replace it with {_OVERRIDE}."
        )

    def parts(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: Think = None,
        args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[str | int]:
        """The ids of the template's markers, and the whole stretches of plain text between them."""
        text, disguise = self._render(
            messages, tools, think, args, add_generation_prompt, continue_final_message
        )
        parts = self._tokenizer.split_markers(text)
        return [disguise.remove(part) if isinstance(part, str) else part for part in parts]

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        think: Think,
        args: object,
        prompt: bool,
        continuing: bool,
    ) -> tuple[str, _Disguise]:
        history, schemas, extras = normalise_messages(messages), normalise_tools(tools), normalise_args(args)
        mark = _mark_the_end(history[-1]) if continuing else ""
        source = self.tool_source if schemas else self.source
        calls = any("tool_calls" in message for message in history)
        if (schemas and not self.supports_tools) or (calls and "tool_calls" not in source):
            raise MonokernelError(
                "This model's chat template has no place for tools or their calls, and would drop them. "
                f"Leave them out, or give another template with {_OVERRIDE}."
            )
        # Contents are most of the bytes, and are known to be strings.
        rest = _as_json([[message | {"content": ""} for message in history], schemas, extras])
        disguise = _Disguise(self._keys, [source, rest, *(message["content"] for message in history)])
        variables = {
            "messages": [disguise.message(message) for message in history],
            "tools": disguise.value(schemas),
            "documents": None,
            **{name: disguise.value(value) for name, value in extras.items()},
            "add_generation_prompt": bool(prompt) and not continuing,
        }
        if check_think(think) is not None:
            variables["enable_thinking"] = on = think not in (False, "none")
            variables.setdefault("thinking", on)  # Granite's name for it.
            if isinstance(think, str):
                variables.setdefault("reasoning_effort", think)
        vocabulary = self._tokenizer.vocabulary
        for name, token in (("bos", vocabulary.bos), ("eos", vocabulary.eos), ("unk", vocabulary.unknown)):
            variables[f"{name}_token"] = "" if token is None else vocabulary.tokens[token]
        with _explained():
            text = sandbox.render(source, variables)
        check_text(text)
        if mark and mark not in text:
            raise MonokernelError(
                "This chat template leaves the last message out, so it cannot be continued. "
                f"Replace it with {_OVERRIDE}."
            )
        return text.partition(mark)[0] if mark else text, disguise


def _mark_the_end(message: dict[str, Any]) -> str:
    """A mark shows where the text ends in the template's output, and shields its last spaces from `trim`."""
    if message["role"] != "assistant" or "tool_calls" in message:
        fault = "holds tool calls" if message["role"] == "assistant" else f"has the role {message['role']}"
        raise MonokernelError(
            f"continue_final_message goes on from an assistant's text, but the last message {fault}. "
            "End with the text to continue, or leave the option out."
        )
    mark = f"end{secrets.token_hex(16)}"
    message["content"] += mark
    return mark


class _Disguise:
    """Keeps the caller's text from spelling a marker while it passes through a template.

    Every marker has a key character, usually `<`. In the caller's text each of those is swapped
    for a character that occurs nowhere else. However the template then cuts and joins that text,
    any marker in its output is its own; the swap is undone in the stretches between them.
    """

    def __init__(self, keys: Iterable[str], texts: Iterable[str]) -> None:
        taken = b"".join([text.encode(errors="surrogatepass") for text in texts]).lower()
        # A stand-in must not occur as a JSON escape either, and the escape's last half shows that.
        unused = (
            c
            for c in map(chr, _STAND_INS)
            if c.encode() not in taken and _escaped(c)[-5:].encode() not in taken
        )
        try:
            self._swaps = [(key, next(unused)) for key in sorted(keys)]
        except StopIteration:
            raise MonokernelError("The conversation holds every rare CJK ideograph. Remove some.") from None
        self._returns = [pair for swap in self._swaps for pair in (swap, tuple(map(_escaped, swap)))]

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        disguised: dict[str, Any] = self.value(message)
        if message["role"] == "assistant" and disguised["content"] != message["content"]:
            # The model wrote these tags, and templates look for them.
            parts = enumerate(_REPLY_TAG.split(message["content"]))
            disguised["content"] = "".join(part if index % 2 else self._text(part) for index, part in parts)
        return disguised

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def remove(self, text: str) -> str:
        for key, stand_in in self._returns:
            text = text.replace(stand_in, key)
        return text

    def _text(self, text: str) -> str:
        for key, stand_in in self._swaps:
            text = text.replace(key, stand_in)
        return text


def _key_character(marker: str) -> str:
    """A character of the marker that templates are unlikely to look for in messages."""
    return min(marker, key=lambda c: (c not in "<[", c.isalnum() or c.isspace() or c in '_"\\'))


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MonokernelError(
            f"Messages, tools and template_args must hold only what JSON can: {error}."
        ) from None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sandbox.TemplateError as error:
        raise MonokernelError(
            f"The chat template {str(error).rstrip('.')}. Check the messages, or replace it with {_OVERRIDE}."
        ) from None
