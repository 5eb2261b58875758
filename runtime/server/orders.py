"""Reads a request's JSON. Each field is honoured, or is known to change nothing, or is refused by name."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_TOP_LOGPROBS
from monokernel.runtime import checks
from monokernel.runtime.params import SamplingParams
from monokernel.runtime.server.errors import invalid, unsupported

#: Replies that one request may ask for.
MAX_CHOICES = 128

#: Fields that go to SamplingParams, with their names there.
_SAMPLING = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repeat_penalty", "ignore_eos")},
    "repetition_penalty": "repeat_penalty",
    "repeat_last_n": "repeat_window",
    "stop_token_ids": "stop_tokens",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}
#: Fields for a hosted service's routing and accounts, which cannot change a reply.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
#: Fields that are accepted only with the value that asks for nothing, and the remedy otherwise.
_NEUTRAL: dict[str, tuple[object, str]] = {
    "response_format": ({"type": "text"}, "Nothing enforces JSON or a schema, so ask for it in the prompt."),
    "modalities": (["text"], "Replies are text."),
    "functions": ([], "Use tools."),
    "function_call": ("none", "Use tools."),
    "echo": (False, "Leave it out."),
    "suffix": ("", "Leave it out."),
    "best_of": (1, "Use n."),
}
_KINDS = {bool: "true or false", list: "a list", dict: "an object", str: "a string"}

Fields = dict[str, Any]


@dataclass(slots=True)
class Order:
    """What a request asks for: `n` replies to each of its prompts."""

    chat: bool
    prompts: list[Any]
    params: SamplingParams
    n: int
    stream: bool
    include_usage: bool
    #: End a reply at its first tool call.
    one_call: bool = False
    #: Further arguments for `Engine.generate`.
    options: Fields = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    def choices(self) -> Iterator[tuple[Any, SamplingParams]]:
        """Each reply's prompt and parameters. A prompt's replies take successive seeds."""
        for prompt in self.prompts:
            yield prompt, self.params
            for index in range(1, self.n):
                seed = None if self.params.seed is None else (self.params.seed + index) % 2**64
                yield prompt, replace(self.params, seed=seed)


def read_order(body: object, *, chat: bool) -> Order:
    """Raises MonokernelError for a bad request. `Engine.generate` checks what depends on the model."""
    if not isinstance(body, dict):
        raise invalid(None, f"The body must be a JSON object, not {reprlib.repr(body)}.")
    fields = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
    for name, (neutral, remedy) in _NEUTRAL.items():
        if (value := fields.pop(name, neutral)) != neutral:
            kind = value.get("type", value) if isinstance(value, dict) else value
            raise unsupported(name, f"{name} {reprlib.repr(kind)}", remedy)
    order = Order(
        chat=chat,
        prompts=[_messages(fields)] if chat else _prompts(fields),
        params=_params(fields, chat),
        n=_integer(fields, "n", 1, MAX_CHOICES) or 1,
        stream=_take(fields, "stream", bool, False),
        include_usage=_take(_take(fields, "stream_options", dict, {}), "include_usage", bool, False),
        options={"prediction": _prediction(fields)},
    )
    if chat:
        order.one_call = not _take(fields, "parallel_tool_calls", bool, True)
        order.options |= {
            "tools": _tools(fields),
            "think": _think(fields),
            "template_args": _take(fields, "chat_template_kwargs", dict, None),
        }
    for name in fields:
        raise unsupported(name[:80], f"The field {name[:80]!r}")
    if order.size > MAX_CHOICES:
        raise invalid("n", f"A request may ask for {MAX_CHOICES} replies, not {order.size:,}. Split it.")
    return order


def _take(fields: Fields, name: str, kind: type, default: Any) -> Any:
    value = fields.pop(name, None)
    if value is not None and not isinstance(value, kind):
        raise invalid(name, f"{name} must be {_KINDS[kind]}, not {reprlib.repr(value)}.")
    return default if value is None else value


def _integer(fields: Fields, name: str, low: int, high: int) -> int | None:
    try:
        return checks.integer(name, fields.pop(name), low, high) if name in fields else None
    except MonokernelError as error:
        raise invalid(name, str(error)) from None


def _params(fields: Fields, chat: bool) -> SamplingParams:
    settings: Fields = {} if chat else {"max_tokens": 16}
    if "repetition_penalty" in fields:  # Under this name it covers the whole context.
        settings["repeat_window"] = -1
    for name, ours in _SAMPLING.items():
        if name in fields:
            settings[ours] = value = _translate(name, fields.pop(name))
            try:
                SamplingParams(**{ours: value})
            except MonokernelError as error:
                raise invalid(name, str(error).replace(ours, name, 1)) from None
    top = _integer(fields, "top_logprobs" if chat else "logprobs", 0, MAX_TOP_LOGPROBS)
    if not chat or _take(fields, "logprobs", bool, False):
        settings["logprobs"] = (top or 0) if chat else top
    elif top:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    return SamplingParams(**settings)


def _translate(name: str, value: Any) -> Any:
    if name == "logit_bias" and isinstance(value, dict):
        return {int(key) if re.fullmatch("[0-9]{1,10}", key) else key: bias for key, bias in value.items()}
    if name == "seed" and type(value) is int and -(2**63) <= value < 0:
        return value + 2**64
    return 0 if (name, value) == ("top_k", -1) else value


def _prompts(fields: Fields) -> list[Any]:
    prompt = fields.pop("prompt", None)
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    for each in prompts:
        if not (isinstance(each, str) or (isinstance(each, list) and all(type(t) is int for t in each))):
            raise invalid("prompt", "prompt must be a string, a list of token ids, or a list of either.")
    return list(prompts)


def _messages(fields: Fields) -> list[Fields]:
    messages: list[Fields] = _take(fields, "messages", list, [])
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise invalid("messages", 'messages must be a list such as [{"role": "user", "content": "Hi"}].')
    for index, message in enumerate(messages):
        for name in ("audio", "function_call"):
            if message.get(name):
                raise unsupported("messages", f"The {name} of messages[{index}]")
        if isinstance(message.get("content"), list):
            message["content"] = _text_of(message["content"], "messages", f"messages[{index}]")
        if message.get("role") == "developer":  # Most templates drop a role that they do not know.
            message["role"] = "system"
    return messages


def _text_of(parts: list[Any], param: str, where: str) -> str:
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind != "text":
            raise unsupported(
                param, f"The part {reprlib.repr(kind)} in {where}", "The model reads only text."
            )
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise invalid(param, f'Each part of {where} must be like {{"type": "text", "text": "Hi"}}.')
    return "".join(part["text"] for part in parts)


def _tools(fields: Fields) -> list[Fields] | None:
    tools: list[Fields] = _take(fields, "tools", list, [])
    for index, tool in enumerate(tools):
        if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
            raise unsupported("tools", f"The tool type {reprlib.repr(kind)}", 'Use "function".')
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise invalid("tools", f"tools[{index}] must have a function, which must have a name.")
        if function.get("strict"):
            raise unsupported(
                "tools", f"strict in tools[{index}]", "Nothing enforces a schema. Set it to false."
            )
    choice = fields.pop("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise unsupported("tool_choice", f"The tool_choice {reprlib.repr(choice)}", 'Use "auto" or "none".')
    return tools if tools and choice == "auto" else None


def _think(fields: Fields) -> bool | None:
    effort = fields.pop("reasoning_effort", None)
    if effort not in (None, "none"):
        remedy = 'Use "none", or give the template its own switch in chat_template_kwargs.'
        raise unsupported("reasoning_effort", f"reasoning_effort {reprlib.repr(effort)}", remedy)
    return False if effort else None


def _prediction(fields: Fields) -> str | None:
    if (prediction := _take(fields, "prediction", dict, None)) is None:
        return None
    content = prediction.get("content")
    if prediction.get("type", "content") != "content" or not isinstance(content, str | list):
        raise invalid("prediction", 'prediction must be like {"type": "content", "content": "The text"}.')
    return content if isinstance(content, str) else _text_of(content, "prediction", "prediction")
