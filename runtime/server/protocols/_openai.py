"""What Chat Completions and Completions share: most of a request's fields, and the frame of a response."""

from __future__ import annotations

import reprlib
import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from monokernel.runtime.completion import Chunk
from monokernel.runtime.server.body import JOINED, TopCount, only
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.job import Job, Json, Served
from monokernel.runtime.server.protocol import Protocol, encode, event
from monokernel.runtime.server.protocols._sampling import Sampled
from monokernel.runtime.server.protocols._timings import timings
from monokernel.runtime.validation import Strict

#: Replies that one request may ask for.
MAX_CHOICES = 128
#: OpenAI's stand-in for the logarithm of zero, which JSON cannot spell.
_LEAST_LOGPROB = -9999.0


def _usage_flag(options: Json) -> Json:
    if not isinstance(flag := options.get("include_usage"), bool | None):
        raise invalid("include_usage", f"include_usage must be true or false, not {reprlib.repr(flag)}.")
    return options


class _Prediction(Strict):
    type: Literal["content"] = "content"
    content: Annotated[str, JOINED]


class Request(Sampled):
    # Accepted only with the value that asks for nothing.
    modalities: Annotated[Any, only(["text"], remedy="Replies are text.")] = None
    audio: Annotated[Any, only(remedy="Replies are text.")] = None
    functions: Annotated[Any, only([], remedy="Use tools.")] = None
    function_call: Annotated[Any, only("none", remedy="Use tools.")] = None
    web_search_options: Annotated[Any, only(remedy="Offer a tool that searches.")] = None
    moderation: Annotated[Any, only()] = None
    best_of: Annotated[Any, only(1, remedy="Use n.")] = None
    n_cmpl: Annotated[Any, only(1, remedy="Use n.")] = None

    #: Each API has its own name and form for it.
    input: Any

    top_logprobs: TopCount = 0
    logprobs: bool = Field(False, validate_default=True)

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: Annotated[dict[Any, Any], AfterValidator(_usage_flag)] = Field(default_factory=dict)
    prediction: _Prediction | None = None

    ignored = (  # For a hosted service's routing, accounts and models, and for other servers' caches.
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"),
    )

    def sampling(self) -> Json:
        return {"logprobs": self.top_logprobs if self.logprobs else None} | super().sampling()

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
        """Each choice is encoded alone, since the last steps of encoding keep the GIL."""
        entries = b",".join(
            encode(_framed(choice.index, self._entry(choice, choice.take()) | _finish(choice)))
            for choice in choices
        )
        return b"".join([encode(self._head | self._totals(choices))[:-1], b',"choices":[', entries, b"]}"])

    def progress(self, choice: Choice) -> bytes:
        chunk = choice.take()
        news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return self._event(choice.index, self._entry(choice, chunk)) if news else b""

    def ending(self, choice: Choice) -> bytes:
        entry = _framed(choice.index, self._content(choice, Chunk("", [])) | _finish(choice))
        times = {} if "usage" in self._head else {"timings": timings(choice)}  # They go in the last event.
        return event(self._head | {"choices": [entry]} | times)

    def closing(self, choices: list[Choice], failure: ApiError | None) -> bytes:
        if failure:
            return event(failure.body)
        totals = event(self._head | {"choices": []} | self._totals(choices)) if "usage" in self._head else b""
        return totals + b"data: [DONE]\n\n"

    def _event(self, index: int, entry: Json) -> bytes:
        return event(self._head | {"choices": [_framed(index, entry)]})

    def _entry(self, choice: Choice, chunk: Chunk) -> Json:
        scores = {} if self.job.sampling["logprobs"] is None else {"logprobs": self._logprobs(choice, chunk)}
        return self._content(choice, chunk) | scores

    def _bytes(self, token: int) -> bytes:
        """A model may have more logits than tokens."""
        tokenizer = self._served.engine.tokenizer
        return tokenizer.token_bytes(token, special=True) if token < len(tokenizer) else b""

    def _spelled(self, token: int) -> str:
        """A token that is part of a character is spelled with escapes, so that no two look alike."""
        return self._bytes(token).decode(errors="backslashreplace")

    def _totals(self, choices: list[Choice]) -> Json:
        return {"usage": self._usage(choices), "timings": timings(choices[0])}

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
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def _framed(index: int, entry: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | entry


def _finish(choice: Choice) -> Json:
    if choice.completion and choice.completion.finish_reason in ("max_tokens", "context_full"):
        return {"finish_reason": "length"}
    return {"finish_reason": "tool_calls" if choice.calls else "stop"}
