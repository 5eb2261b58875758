"""OpenAI's Chat Completions API."""

from __future__ import annotations

import json
import reprlib
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from monokernel.loader.text import bulk
from monokernel.runtime.backends.interface import Logprobs
from monokernel.runtime.completion import Chunk, ToolCall
from monokernel.runtime.server.body import JOINED, Effort, check_count, only
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import invalid
from monokernel.runtime.server.job import Json, Served
from monokernel.runtime.server.protocols._openai import OpenAI, Request, finite
from monokernel.runtime.validation import Strict

_UNSET: tuple[object, ...] = (None, False, "", [], {})


class _Message(Strict):
    audio: Annotated[Any, only(*_UNSET)] = None
    content: Annotated[Any, JOINED] = None


class _Function(Strict):
    name: str
    parameters: dict[Any, Any] | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Annotated[Any, only("function", remedy='Use "function".')] = "function"
    function: _Function


class _AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[_Tool] = Field(fail_fast=True)


class _Subset(Strict):
    allowed_tools: _AllowedTools


_BY_INDEX = TypeAdapter(dict[int, _Message])


# A template gets messages and tools as they were sent, with all their keys in their order.
def _messages(messages: list[Any]) -> list[Any]:
    """Most are plain, and a long history should not cost a model for each."""
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or isinstance(message.get("content"), list) or message.get("audio"):
            message["content"] = _BY_INDEX.validate_python({index: message})[index].content
        if message.get("role") == "developer":  # Few models were trained with that role.
            message["role"] = "system"
    return messages


def _tool(tool: Any) -> Any:
    _Tool.model_validate(tool)
    return tool


def _tool_choice(choice: Any) -> str | _Tool | _AllowedTools:
    if isinstance(choice, dict):
        if choice.get("type") == "allowed_tools":
            return _Subset.model_validate(choice).allowed_tools
        return _Tool.model_validate(choice)
    if choice not in ("auto", "none", "required"):
        raise invalid(
            "tool_choice",
            'tool_choice must be "auto", "none", "required" or an object that names a function, '
            f"not {reprlib.repr(choice)}.",
        )
    return str(choice)


class _Request(Request):
    echo: Annotated[Any, only(False, remedy="Use /v1/completions.")] = None
    suffix: Annotated[Any, only("", remedy="Use /v1/completions.")] = None
    parse_special: Annotated[Any, only(False, remedy="Only the chat template writes control tokens.")] = None
    reasoning_format: Annotated[Any, only("auto", "deepseek", remedy="Read reasoning_content.")] = None

    input: Annotated[list[Any], AfterValidator(_messages)] = Field(alias="messages", min_length=1)
    parallel_tool_calls: bool = True
    tools: list[Annotated[Any, AfterValidator(_tool)]] = Field(default_factory=list, fail_fast=True)
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[Any, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("logprobs")
    @classmethod
    def _asked_for(cls, logprobs: bool, info: ValidationInfo) -> bool:
        if info.data.get("top_logprobs") and not logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
        return logprobs

    @field_validator("add_generation_prompt")
    @classmethod
    def _unless_continued(cls, add: bool, info: ValidationInfo) -> bool:
        if add == info.data.get("continue_final_message"):
            message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
            raise invalid("add_generation_prompt", message)
        return add

    def offer(self) -> Json:
        """The fields of a job that say which tools the reply may call."""
        choice = self.tool_choice
        if isinstance(choice, _Tool):
            return {"tools": self.tools, "tool_name": choice.function.name}
        if not isinstance(choice, _AllowedTools):
            return {"tools": self.tools, "tool_choice": choice}
        allowed = {tool.function.name for tool in choice.tools}
        tools = [tool for tool in self.tools if tool["function"]["name"] in allowed]
        if absent := allowed - {tool["function"]["name"] for tool in tools}:
            raise invalid(
                "tool_choice", f"tool_choice allows {reprlib.repr(min(absent))}, which is not in tools."
            )
        return {"tools": tools, "tool_choice": choice.mode}


class ChatCompletions(OpenAI):
    path = "/v1/chat/completions"

    def __init__(self, body: Json, served: Served) -> None:
        check_count(served, body.get("messages"))
        if isinstance(tools := body.get("tools"), list):
            bulk.check_count(len(tools), bulk.MAX_TOOLS, "tools")
        request = _Request.read(body, served)
        job = request.job(
            [request.input],
            parallel_tool_calls=request.parallel_tool_calls,
            think=request.reasoning_effort,
            template_args=request.chat_template_kwargs,
            continue_final_message=request.continue_final_message,
            **request.offer(),
        )
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, served, job, "chatcmpl-", kind)

    def opening(self, choice: Choice) -> bytes:
        return self._event(choice.index, {"delta": {"role": "assistant", "content": ""}})

    def _content(self, choice: Choice, chunk: Chunk) -> Json:
        calls = [_call(call) for call in chunk.tool_calls]
        if self.stream:
            calls = [{"index": i, **call} for i, call in enumerate(calls, choice.calls - len(calls))]
        parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
        said = {name: part for name, part in parts.items() if part}
        if self.stream:
            return {"delta": said}
        return {"message": {"role": "assistant", "content": None if calls else ""} | said}

    def _logprobs(self, choice: Choice, chunk: Chunk) -> Json:
        return {"content": [partial(self._scored, entry) for entry in chunk.logprobs or ()], "refusal": None}

    def _scored(self, entry: Logprobs) -> Json:
        likeliest = [self._token(*top) for top in entry.top]
        return self._token(entry.token, entry.logprob) | {"top_logprobs": likeliest}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._spelled(token), "logprob": finite(logprob), "bytes": list(self._bytes(token))}


def _call(call: ToolCall) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call["id"], "type": "function", "function": function}


ENDPOINTS = (ChatCompletions,)
