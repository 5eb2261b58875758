"""llama-server's `/infill`."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from monokernel.runtime.completion import Chunk
from monokernel.runtime.server.body import only
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError
from monokernel.runtime.server.job import Job, Json, Served
from monokernel.runtime.server.protocol import Protocol, encode, event
from monokernel.runtime.server.protocols._fill_in import FillInPrompt
from monokernel.runtime.server.protocols._sampling import Sampled
from monokernel.runtime.server.protocols._timings import timings
from monokernel.runtime.validation import Strict

_STOP_TYPES = {"max_tokens": "limit", "context_full": "limit"}


class _File(Strict):
    filename: str = "tmp"
    text: str


class _Request(Sampled):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = Field(default_factory=list, fail_fast=True)
    #: The start of the missing text.
    prompt: str = ""
    return_tokens: bool = False
    n_cmpl: Annotated[Any, only(1, remedy="Send a request for each.")] = None
    n: Annotated[Any, only(1, remedy="Send a request for each.")] = None

    ignored = ("model", "cache_prompt", "id_slot", "n_cache_reuse")


class Infill(Protocol):
    path = "/infill"

    def __init__(self, body: Json, served: Served) -> None:
        self._request = request = _Request.read(body, served)
        self._served, self._prompt = served, FillInPrompt(served.engine, "input_suffix")
        self.job, self.stream = Job(prompts=[[]], sampling=request.sampling()), request.stream
        self._truncated = False

    async def prepare(self) -> None:
        request, context = self._request, self._served.engine.max_context
        asked = self.job.sampling.get("max_tokens", self._served.defaults.sampling.get("max_tokens"))
        ids, self._truncated = await asyncio.to_thread(
            self._prompt.among,
            [(file.filename, file.text) for file in request.input_extra],
            [request.input_prefix, request.prompt],
            [request.input_suffix],
            reply=context // 4 if asked is None else min(asked, context // 2),
        )
        self.job = replace(self.job, prompts=[ids])

    def whole(self, choices: list[Choice]) -> bytes:
        (choice,) = choices
        chunk = choice.take()
        return encode(self._last(choice, chunk if self._request.return_tokens else Chunk(chunk.text, [])))

    def progress(self, choice: Choice) -> bytes:
        return event(self._piece(choice, choice.take()))

    def ending(self, choice: Choice) -> bytes:
        return event(self._last(choice, Chunk("", [])))

    def closing(self, choices: list[Choice], failure: ApiError | None) -> bytes:
        return event(failure.body) if failure else b""

    def _piece(self, choice: Choice, chunk: Chunk) -> Json:
        return {
            "index": 0,
            "content": chunk.text,
            "tokens": chunk.token_ids,
            "stop": False,
            "tokens_predicted": choice.tokens,
            "tokens_evaluated": choice.prompt_tokens,
        }

    def _last(self, choice: Choice, chunk: Chunk) -> Json:
        completion = choice.completion
        assert completion
        word = completion.stop_string
        return self._piece(choice, chunk) | {
            "stop": True,
            "model": self._served.name,
            "has_new_line": "\n" in completion.text,
            "truncated": self._truncated or completion.finish_reason == "context_full",
            "stop_type": "word" if word else _STOP_TYPES.get(completion.finish_reason, "eos"),
            "stopping_word": word or "",
            "tokens_cached": choice.prompt_tokens + choice.tokens,
            "timings": timings(choice),
        }


ENDPOINTS = (Infill,)
