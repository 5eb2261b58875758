"""Replies as OpenAI's objects, whole and streamed."""

from __future__ import annotations

import json
import secrets
import time
from typing import Any

from monokernel.runtime.completion import Chunk, ToolCall
from monokernel.runtime.engine import Engine
from monokernel.runtime.server.choices import Choice
from monokernel.runtime.server.orders import Order

Json = dict[str, Any]
#: OpenAI's stand-in for the logarithm of zero, which JSON cannot spell.
_LEAST_LOGPROB = -9999.0


def encode(value: object) -> bytes:
    """In ASCII, so that no client's line splitter finds a line break in a reply's text."""
    return json.dumps(value, separators=(",", ":")).encode()


def event(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


class Format:
    """The objects of one response."""

    def __init__(self, order: Order, engine: Engine) -> None:
        self._order = order
        self._tokenizer = engine.tokenizer
        kind = "chat.completion.chunk" if order.stream else "chat.completion"
        self._head: Json = {
            "id": ("chatcmpl-" if order.chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if order.chat else "text_completion",
            "created": int(time.time()),
            "model": engine.model_name,
        } | ({"usage": None} if order.include_usage else {})

    def whole(self, choices: list[Choice]) -> bytes:
        entries = [self._entry(choice, choice.take()) for choice in choices]
        for entry, choice in zip(entries, choices, strict=True):
            entry["finish_reason"] = _finish_reason(choice)
        return encode(self._head | {"choices": entries, "usage": self._usage(choices)})

    def opening(self, choice: Choice) -> bytes:
        return (
            self._event(self._bare(choice, {"role": "assistant", "content": ""})) if self._order.chat else b""
        )

    def progress(self, choice: Choice) -> bytes:
        """One event with all that is ready, if anything is."""
        chunk = choice.take()
        news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return self._event(self._entry(choice, chunk)) if news else b""

    def ending(self, choice: Choice) -> bytes:
        return self._event(self._bare(choice, {}) | {"finish_reason": _finish_reason(choice)})

    def closing(self, choices: list[Choice]) -> bytes:
        usage = {"choices": [], "usage": self._usage(choices)}
        return (event(self._head | usage) if self._order.include_usage else b"") + b"data: [DONE]\n\n"

    def _event(self, entry: Json) -> bytes:
        return event(self._head | {"choices": [entry]})

    def _bare(self, choice: Choice, message: Json) -> Json:
        key = "delta" if self._order.stream else "message"
        content = {key: message} if self._order.chat else {"text": message.get("content", "")}
        return {"index": choice.index, **content, "logprobs": None, "finish_reason": None}

    def _entry(self, choice: Choice, chunk: Chunk) -> Json:
        calls = [_call(call) for call in chunk.tool_calls]
        message: Json = {}
        if self._order.stream:
            calls = [{"index": i, **call} for i, call in enumerate(calls, choice.calls_taken - len(calls))]
        else:
            message = {"role": "assistant", "content": None if calls else ""}
        parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
        entry = self._bare(choice, message | {name: part for name, part in parts.items() if part})
        if self._order.params.logprobs is not None:
            entry["logprobs"] = (
                self._chat_logprobs(chunk) if self._order.chat else self._logprobs(choice, chunk)
            )
        return entry

    def _token(self, token: int, logprob: float) -> Json:
        """A token that is part of a character is spelled with escapes, so that no two look alike."""
        data = self._tokenizer.token_bytes(token, special=True)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}

    def _chat_logprobs(self, chunk: Chunk) -> Json:
        content = [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for entry in chunk.logprobs or ()
        ]
        return {"content": content, "refusal": None}

    def _logprobs(self, choice: Choice, chunk: Chunk) -> Json:
        """The older form, as lists side by side."""
        entries, offsets = self._chat_logprobs(chunk)["content"], []
        for token in chunk.token_ids:
            offsets.append(choice.characters_taken)
            choice.characters_taken += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{t["token"]: t["logprob"] for t in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": offsets,
        }

    def _usage(self, choices: list[Choice]) -> Json:
        """A prompt counts once, however many replies it has."""
        completions = [choice.completion for choice in choices if choice.completion]
        firsts = completions[:: self._order.n]
        prompt, made = sum(first.prompt_tokens for first in firsts), sum(choice.tokens for choice in choices)
        accepted, drafted = sum(c.accepted for c in completions), sum(c.drafted for c in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


def _call(call: ToolCall) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call["id"], "type": "function", "function": function}


def _finish_reason(choice: Choice) -> str:
    if choice.completion and choice.completion.finish_reason in ("max_tokens", "context_full"):
        return "length"
    return "tool_calls" if choice.calls else "stop"
