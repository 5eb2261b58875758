"""What Chat Completions and Completions share: most of a request's fields, and the frame of a response."""

from __future__ import annotations

import reprlib
import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from monokernel.runtime.completion import Chunk
from monokernel.runtime.server.body import JOINED, Body, Option, TopCount, only
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.job import Job, Json, Served
from monokernel.runtime.server.protocol import Protocol, encode, event
from monokernel.runtime.validation import Strict

#: Replies that one request may ask for.
MAX_CHOICES = 128
#: OpenAI's stand-in for the logarithm of zero, which JSON cannot spell.
_LEAST_LOGPROB = -9999.0
_NO_SCHEMA = "Nothing enforces JSON or a schema, so ask for it in the prompt."


def _usage_flag(options: Json) -> Json:
    if not isinstance(flag := options.get("include_usage"), bool | None):
        raise invalid("include_usage", f"include_usage must be true or false, not {reprlib.repr(flag)}.")
    return options


class _Prediction(Strict):
    type: Literal["content"] = "content"
    content: Annotated[str, JOINED]


class Request(Body):
    # Accepted only with the value that asks for nothing.
    response_format: Annotated[Any, only({"type": "text"}, remedy=_NO_SCHEMA)] = None
    modalities: Annotated[Any, only(["text"], remedy="Replies are text.")] = None
    functions: Annotated[Any, only([], remedy="Use tools.")] = None
    function_call: Annotated[Any, only("none", remedy="Use tools.")] = None
    echo: Annotated[Any, only(False)] = None
    suffix: Annotated[Any, only("")] = None
    best_of: Annotated[Any, only(1, remedy="Use n.")] = None

    #: Each API has its own name and form for it.
    input: Any

    temperature: Option = None
    top_p: Option = None
    top_k: Option = None
    min_p: Option = None
    seed: Option = None
    stop: Option = None
    logit_bias: Option = None
    presence_penalty: Option = None
    frequency_penalty: Option = None
    repeat_penalty: Option = None
    ignore_eos: Option = None
    repetition_penalty: Option = None
    repeat_last_n: Option = None
    stop_token_ids: Option = None
    max_tokens: Option = None
    max_completion_tokens: Option = None
    top_logprobs: TopCount = 0
    logprobs: bool = Field(False, validate_default=True)

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: Annotated[dict[Any, Any], AfterValidator(_usage_flag)] = Field(default_factory=dict)
    prediction: _Prediction | None = None

    ignored = (  # For a hosted service's routing and accounts.
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )

    def sampling(self) -> Json:
        options: Json = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.repetition_penalty is not None:  # Under this name it covers the whole context.
            options["repeat_window"] = -1
        return options | super().sampling()

    def job(self, prompts: list[Any], **options: Any) -> Job:
        """`options` are further fields of the job."""
        prediction = self.prediction.content if self.prediction else None
        job = Job(prompts=prompts, sampling=self.sampling(), n=self.n, prediction=prediction, **options)
        if job.size > MAX_CHOICES:
            raise invalid("n", f"A request may ask for {MAX_CHOICES} replies, not {job.size:,}. Split it.")
        return job


class OpenAI(Protocol):
    def __init__(self, request: Request, served: Served, job: Job, id_prefix: str, kind: str) -> None:
        self.job, self.stream, self._served = job, request.stream, served
        self._head: Json = {
            "id": id_prefix + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": served.name,
        } | ({"usage": None} if request.stream_options.get("include_usage") else {})

    @abstractmethod
    def _content(self, choice: Choice, chunk: Chunk) -> Json:
        """The fields of a choice that hold a chunk's text."""

    @abstractmethod
    def _logprobs(self, choice: Choice, chunk: Chunk) -> Json: ...

    def whole(self, choices: list[Choice]) -> bytes:
        entries = [
            _framed(choice, self._entry(choice, choice.take()) | _finish(choice)) for choice in choices
        ]
        return encode(self._head | {"choices": entries, "usage": self._usage(choices)})

    def progress(self, choice: Choice) -> bytes:
        chunk = choice.take()
        news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return self._event(choice, self._entry(choice, chunk)) if news else b""

    def ending(self, choice: Choice) -> bytes:
        return self._event(choice, self._content(choice, Chunk("", [])) | _finish(choice))

    def closing(self, choices: list[Choice], failure: ApiError | None) -> bytes:
        if failure:
            return event(failure.body)
        usage = {"choices": [], "usage": self._usage(choices)}
        return (event(self._head | usage) if "usage" in self._head else b"") + b"data: [DONE]\n\n"

    def _event(self, choice: Choice, entry: Json) -> bytes:
        return event(self._head | {"choices": [_framed(choice, entry)]})

    def _entry(self, choice: Choice, chunk: Chunk) -> Json:
        scores = {} if self.job.sampling["logprobs"] is None else {"logprobs": self._logprobs(choice, chunk)}
        return self._content(choice, chunk) | scores

    def _scored_tokens(self, chunk: Chunk) -> list[Json]:
        return [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for entry in chunk.logprobs or ()
        ]

    def _token(self, token: int, logprob: float) -> Json:
        """A token that is part of a character is spelled with escapes, so that no two look alike."""
        data = self._served.engine.tokenizer.token_bytes(token, special=True)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}

    def _usage(self, choices: list[Choice]) -> Json:
        """A prompt counts once, however many replies it has."""
        completions = [choice.completion for choice in choices if choice.completion]
        firsts = completions[:: self.job.n]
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


def _framed(choice: Choice, entry: Json) -> Json:
    return {"index": choice.index, "logprobs": None, "finish_reason": None} | entry


def _finish(choice: Choice) -> Json:
    if choice.completion and choice.completion.finish_reason in ("max_tokens", "context_full"):
        return {"finish_reason": "length"}
    return {"finish_reason": "tool_calls" if choice.calls else "stop"}
