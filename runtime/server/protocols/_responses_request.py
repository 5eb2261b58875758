"""The body of a request in OpenAI's Responses API."""

from __future__ import annotations

import reprlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field, PlainValidator, TypeAdapter

from monokernel.runtime.server.body import Effort, Option, only
from monokernel.runtime.server.errors import invalid, unsupported
from monokernel.runtime.server.job import Job, Json
from monokernel.runtime.server.protocols._history import STATELESS, History, by_type, chat_tool
from monokernel.runtime.server.protocols._sampling import Sampled
from monokernel.runtime.validation import Strict

_NO_LOGPROBS = "Ask /v1/chat/completions for log-probabilities."


class _Text(Strict):
    text: str


class _Refusal(Strict):
    text: str = Field(alias="refusal")


_TEXTS = dict.fromkeys((None, "text", "input_text", "output_text", "reasoning_text", "summary_text"), _Text)
_Part = Annotated[Any, by_type({**_TEXTS, "refusal": _Refusal}, "The model reads only text.")]
_PARTS: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[_Part], FailFast()])


def _joined(content: object) -> object:
    if isinstance(content, list):
        return "\n".join(part.text for part in _PARTS.validate_python(content))
    return "" if content is None else content


_Content = Annotated[str, BeforeValidator(_joined)]
_Label = Annotated[str, Field(max_length=512)]


class _Message(Strict):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content

    def add_to(self, history: History) -> None:
        history.say(
            "system" if self.role == "developer" else self.role, self.content, apart=self.role == "user"
        )


class _Reasoning(Strict):
    content: _Content = ""
    summary: _Content = ""

    def add_to(self, history: History) -> None:
        history.think(self.content or self.summary)


class _Call(Strict):
    call_id: str
    name: str
    arguments: str

    def add_to(self, history: History) -> None:
        history.call(self.call_id, self.name, self.arguments)


class _Result(Strict):
    call_id: str | None = None
    output: _Content

    def add_to(self, history: History) -> None:
        history.result(self.call_id, self.output)


_Item = Annotated[
    Any,
    by_type(
        {
            None: _Message,
            "message": _Message,
            "reasoning": _Reasoning,
            "function_call": _Call,
            "function_call_output": _Result,
        },
        "Send each message, reasoning, function_call and function_call_output in full.",
    ),
]


class _Function(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[Any, Any] | None = None
    strict: bool | None = None


class _Named(Strict):
    type: Literal["function"]
    name: str


_ONLY_FUNCTIONS = 'The server runs no tool itself. Use "function".'


class _Allowed(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[_Named, by_type({"function": _Named}, _ONLY_FUNCTIONS)]] = Field(fail_fast=True)


_MODES: TypeAdapter[str] = TypeAdapter(Literal["auto", "none", "required"])
_CHOICES: TypeAdapter[Any] = TypeAdapter(
    Annotated[Any, by_type({"function": _Named, "allowed_tools": _Allowed}, _ONLY_FUNCTIONS)]
)


class _Format(Strict):
    type: Literal["text", "json_object"] = "text"


class _SchemaFormat(Strict):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: dict[Any, Any] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


_FORMATS = by_type(
    {"text": _Format, "json_object": _Format, "json_schema": _SchemaFormat},
    'Use "text", "json_object" or "json_schema".',
)


class _TextOptions(Strict):
    format: Annotated[Any, _FORMATS] | None = None


class _ReasoningOptions(Strict):
    effort: Effort | None = None


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _few_labels(value: object) -> object:
    if isinstance(value, dict) and (len(value) > 16 or any(len(key) > 64 for key in value)):
        raise invalid("metadata", "metadata may have 16 keys, each of at most 64 characters.")
    return value


def _choice(value: object) -> object:
    return (_CHOICES if isinstance(value, dict) else _MODES).validate_python(value)


class Request(Sampled):
    previous_response_id: Annotated[Any, only("", remedy=STATELESS)] = None
    conversation: Annotated[Any, only(remedy=STATELESS)] = None
    prompt: Annotated[Any, only(remedy="Use instructions and input.")] = None
    background: Annotated[Any, only(False, remedy="Use stream.")] = None
    top_logprobs: Annotated[Any, only(0, remedy=_NO_LOGPROBS)] = None

    input: Annotated[list[_Item], BeforeValidator(_items)] = Field(fail_fast=True)
    instructions: str | None = None
    tools: list[Annotated[_Function, by_type({"function": _Function}, _ONLY_FUNCTIONS)]] = Field(
        default_factory=list, fail_fast=True
    )
    tool_choice: Annotated[Any, PlainValidator(_choice)] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: dict[Any, Any] | None = None
    include: list[str] = Field(default_factory=list, fail_fast=True)
    metadata: Annotated[dict[str, _Label], BeforeValidator(_few_labels)] = Field(default_factory=dict)
    max_output_tokens: Option = None

    ignored = (
        *("model", "user", "store", "service_tier", "safety_identifier", "stream_options", "truncation"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "max_tool_calls"),
    )

    def job(self) -> Job:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "include 'message.output_text.logprobs'", _NO_LOGPROBS)
        choice, tools = self.tool_choice, self.tools
        if isinstance(choice, _Allowed):
            names = {tool.name for tool in choice.tools}
            if missing := names - {tool.name for tool in tools}:
                raise invalid(
                    "tool_choice", f"tool_choice allows {reprlib.repr(min(missing))}, which is not in tools."
                )
            choice, tools = choice.mode, [tool for tool in tools if tool.name in names]
        named = isinstance(choice, _Named)
        return Job(
            prompts=[self._messages()],
            sampling=self.sampling() | self._constraint(),
            tools=[chat_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools],
            tool_choice="required" if named else choice,
            tool_name=choice.name if named else None,
            parallel_tool_calls=self.parallel_tool_calls,
            think=self.reasoning.effort,
            template_args=self.chat_template_kwargs,
        )

    def echo(self) -> Json:
        """The settings, which a response repeats."""
        names = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"
        return {name: getattr(self, name) for name in names} | {
            "reasoning": _plain(self.reasoning),
            "text": {"format": _plain(self.text.format or _Format())},
            "tool_choice": _plain(self.tool_choice),
            "tools": _plain(self.tools),
        }

    def _messages(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.say("system", self.instructions)
        for item in self.input:
            item.add_to(history)
        if not (messages := history.messages()):
            raise invalid("input", "input must hold at least one message.")
        return messages

    def _constraint(self) -> Json:
        match self.text.format:
            case _SchemaFormat(json_schema=schema):
                return {"json_schema": schema}
            case _Format(type="json_object"):
                return {"json_schema": {"type": "object"}}
        return {}


def _plain(value: Any) -> Any:
    """As JSON. Unlike `model_dump`, it does not copy a schema, or choke on a deep one."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Strict):
        return {f.alias or name: _plain(getattr(value, name)) for name, f in type(value).model_fields.items()}
    return value
