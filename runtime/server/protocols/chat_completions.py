"""OpenAI's Chat Completions API."""

from __future__ import annotations

import json
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, WrapValidator, field_validator

from monokernel.runtime.completion import Chunk, ToolCall
from monokernel.runtime.server.body import JOINED, Effort, check_count, only
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import invalid
from monokernel.runtime.server.job import Json, Served
from monokernel.runtime.server.protocols._openai import OpenAI, Request
from monokernel.runtime.validation import Strict

_UNSET: tuple[object, ...] = (None, False, "", [], {})


class _Message(Strict):
    audio: Annotated[Any, only(*_UNSET)] = None
    function_call: Annotated[Any, only(*_UNSET)] = None
    content: Annotated[Any, JOINED] = None


class _Function(Strict):
    name: str
    strict: Annotated[Any, only(*_UNSET, remedy="Nothing enforces a schema. Set it to false.")] = None


class _Tool(Strict):
    type: Annotated[Any, only("function", remedy='Use "function".')] = "function"
    function: _Function


# A template gets messages and tools as they were sent, with all their keys in their order.
def _message(message: Json, check: Any) -> Json:
    if (content := check(message).content) is not None:
        message["content"] = content
    if message.get("role") == "developer":  # Most templates drop a role that they do not know.
        message["role"] = "system"
    return message


def _tool(tool: Json, check: Any) -> Json:
    check(tool)
    return tool


class _Request(Request):
    input: list[Annotated[_Message, WrapValidator(_message)]] = Field(
        alias="messages", min_length=1, fail_fast=True
    )
    parallel_tool_calls: bool = True
    tools: list[Annotated[_Tool, WrapValidator(_tool)]] = Field(default_factory=list, fail_fast=True)
    tool_choice: Annotated[Any, only("auto", "none", remedy='Use "auto" or "none".')] = "auto"
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[Any, Any] | None = None

    @field_validator("logprobs")
    @classmethod
    def _asked_for(cls, logprobs: bool, info: ValidationInfo) -> bool:
        if info.data.get("top_logprobs") and not logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
        return logprobs


class ChatCompletions(OpenAI):
    path = "/v1/chat/completions"

    def __init__(self, body: Json, served: Served) -> None:
        check_count(served, body.get("messages"))
        request = _Request.read(body, served)
        job = request.job(
            [request.input],
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            reasoning_effort=request.reasoning_effort,
            template_args=request.chat_template_kwargs,
        )
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, served, job, "chatcmpl-", kind)

    def opening(self, choice: Choice) -> bytes:
        return self._event(choice, {"delta": {"role": "assistant", "content": ""}})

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
        return {"content": self._scored_tokens(chunk), "refusal": None}


def _call(call: ToolCall) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call["id"], "type": "function", "function": function}


ENDPOINTS = (ChatCompletions,)
