"""OpenAI's Completions API."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any

from pydantic import BeforeValidator, FailFast, Field, ValidationError, WrapValidator

from monokernel.runtime.completion import Chunk
from monokernel.runtime.server.body import TopCount
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import invalid
from monokernel.runtime.server.job import Json, Served
from monokernel.runtime.server.protocols._openai import OpenAI, Request

_Prompt = str | Annotated[list[int], Field(fail_fast=True)]


def _prompts(prompt: Any, check: Any) -> Any:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    try:
        return check(prompt if several else [prompt])
    except ValidationError:
        raise invalid(
            "prompt", "prompt must be a string, a list of token ids, or a list of either."
        ) from None


class _Request(Request):
    input: Annotated[list[_Prompt], FailFast(), WrapValidator(_prompts)] = Field(alias="prompt")
    # Here `logprobs` is the count, and asks for log-probabilities by being there.
    top_logprobs: TopCount = Field(0, alias="logprobs")
    logprobs: Annotated[bool, BeforeValidator(lambda _: True)] = False

    def sampling(self) -> Json:
        return {"max_tokens": 16} | super().sampling()


class Completions(OpenAI):
    path = "/v1/completions"

    def __init__(self, body: Json, served: Served) -> None:
        request = _Request.read(body, served)
        super().__init__(request, served, request.job(request.input), "cmpl-", "text_completion")
        self._characters_sent: Counter[Choice] = Counter()

    def _content(self, choice: Choice, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, choice: Choice, chunk: Chunk) -> Json:
        entries, offsets = self._scored_tokens(chunk), []
        for data in map(self._served.engine.tokenizer.token_bytes, chunk.token_ids):
            offsets.append(self._characters_sent[choice])
            self._characters_sent[choice] += sum(byte & 0xC0 != 0x80 for byte in data)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{t["token"]: t["logprob"] for t in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": offsets,
        }


ENDPOINTS = (Completions,)
