"""The public entry point: a model on a device."""

from __future__ import annotations

import os
import reprlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel import progress
from monokernel.errors import MonokernelError
from monokernel.kernel.tuning import Tuning
from monokernel.limits import MAX_BURST, MAX_END_TOKENS, MAX_ROWS
from monokernel.loader.model import DEFAULT_MODEL, Model, load_model
from monokernel.loader.weights import ModelConfig
from monokernel.runtime import checks
from monokernel.runtime.device import Capacity
from monokernel.runtime.devices import check_device_name, open_device
from monokernel.runtime.generation import Generation
from monokernel.runtime.jobs import ScoreJob, TextJob
from monokernel.runtime.pages import pages_for
from monokernel.runtime.params import SamplingParams, resolve
from monokernel.runtime.runner import Runner
from monokernel.runtime.stops import StopFilter

DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 20

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]


def context_size(asked: int | None, config: ModelConfig) -> int:
    """0 stands for the model's trained length, and None for that length up to DEFAULT_CONTEXT."""
    if asked is None:
        return min(config.context_length, DEFAULT_CONTEXT)
    return checks.integer("max_context", asked, 0, MAX_CONTEXT) or min(config.context_length, MAX_CONTEXT)


class Engine:
    """A model on a device, serving up to `max_batch` requests in each step. Safe to share between threads.

    `max_context` bounds a request's prompt plus reply; 0 means the model's trained length, and None
    that length up to 8,192. `burst` bounds the steps in one kernel launch. `pre_tokenizer` and
    `chat_template` override those in the model's file.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
        *,
        device: str = "auto",
        max_batch: int = MAX_ROWS,
        max_context: int | None = None,
        kv_type: str = "f16",
        speculate: str = "off",
        burst: int | None = None,
        pre_tokenizer: str | None = None,
        chat_template: str | None = None,
        _tuning: Tuning | None = None,
    ) -> None:
        check_device_name(device)
        checks.only("kv_type", kv_type, "f16")
        checks.only("speculate", speculate, "off")
        slots = checks.integer("max_batch", max_batch, 1, MAX_ROWS)
        burst = MAX_BURST if burst is None else checks.integer("burst", burst, 1)
        if isinstance(model, str | os.PathLike):
            model = load_model(model, pre_tokenizer=pre_tokenizer, chat_template=chat_template)
        elif not isinstance(model, Model):
            raise MonokernelError(f"model must be a path or a name, not {reprlib.repr(model)}.")
        elif pre_tokenizer is not None or chat_template is not None:
            raise MonokernelError("Give pre_tokenizer and chat_template to load_model, not with its result.")

        self._model = model
        if model.synthetic:
            progress.notice(f"{model.name} is synthetic: its weights are random, so its text means nothing.")
        self._end_tokens = frozenset(model.end_tokens)
        self.tokenizer = model.tokenizer
        self.config = model.outline.config
        self.max_context = context_size(max_context, self.config)
        if self.max_context > (trained := self.config.context_length):
            progress.notice(f"{model.name} was trained on {trained:,} positions; it may ramble past them.")

        capacity = Capacity(slots, self.max_context, slots * pages_for(self.max_context))
        watched = tuple(model.end_tokens)[:MAX_END_TOKENS]
        self._device = open_device(device, model.weights, capacity, watched, _tuning)
        #: "cpu" or "cuda:N".
        self.device = self._device.name
        self._runner = Runner(self._device, min(burst, MAX_BURST))
        self._close = weakref.finalize(self, self._runner.close)

    def generate(
        self,
        prompt: str | TokenIds | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        think: bool | None = None,
    ) -> Generation:
        """Queue a reply to raw text, to token ids, or to chat messages.

        Raw text gets a BOS if the model wants one, and never yields a control token. Messages go
        through the chat template, as do `tools` and `think`. Work starts when a result is waited for.
        """
        if params is None:
            params = SamplingParams()
        elif not isinstance(params, SamplingParams):
            raise MonokernelError(f"params must be a SamplingParams, not {reprlib.repr(params)}.")
        job = TextJob(
            self._checked_ids(self._encode(prompt, tools, think)),
            max_tokens=params.max_tokens,
            max_context=self.max_context,
            sampling=resolve(params, self._model.sampling_defaults, self.config.vocab),
            end_tokens=self._end_tokens,
            stream=self.tokenizer.stream(),
            stops=StopFilter(params.stop) if params.stop else None,
        )
        if not job.done:
            self._runner.submit(job)
        return Generation(self, self._runner, job, self._model.name)

    def logits(self, ids: TokenIds) -> NDArray[np.float32]:
        """The device's logits after each token, as [len(ids), vocab]."""
        tokens = self._checked_ids(ids)
        result = np.empty((len(tokens), self.config.vocab), np.float32)

        def store(position: int, logits: NDArray[np.float32]) -> None:
            result[position : position + len(logits)] = logits

        self._score(tokens, 0, store)
        return result

    def log_probs(self, ids: TokenIds, start: int = 1) -> NDArray[np.float64]:
        """The log-probability of each of `ids[start:]` given the tokens before it."""
        tokens = self._checked_ids(ids)
        start = checks.integer("start", start, 1, len(tokens))
        result = np.empty(len(tokens))

        def store(position: int, logits: NDArray[np.float32]) -> None:
            targets = slice(position + 1, position + 1 + len(logits))
            shifted = logits - logits.max(axis=1, keepdims=True)
            log_total = np.log(np.exp(shifted).sum(axis=1, dtype=np.float64))
            result[targets] = shifted[range(len(logits)), tokens[targets]] - log_total

        if start < len(tokens):
            self._score(tokens[:-1], start - 1, store)
        return result[start:]

    def close(self) -> None:
        """Cancel what is running and free the device. Safe to call twice."""
        self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _score(
        self, tokens: list[int], start: int, store: Callable[[int, NDArray[np.float32]], None]
    ) -> None:
        job = ScoreJob(tokens, start, store)
        self._runner.submit(job)
        self._runner.wait(job)
        if job.error:
            raise job.error

    def _encode(self, prompt: Any, tools: Sequence[Mapping[str, Any]] | None, think: bool | None) -> Any:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            # Only the last message is sure to reach the prompt: templates drop parts of earlier ones.
            self._refuse_huge_text(prompt[-1].get("content") if isinstance(prompt[-1], Mapping) else None)
            return self._model.template.encode(prompt, tools=tools, think=think)
        if tools or think is not None:
            raise MonokernelError("tools and think act through the chat template, so they need messages.")
        self._refuse_huge_text(prompt)
        return self.tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt

    def _refuse_huge_text(self, text: object) -> None:
        """Spare the caller the wait for megabytes to be tokenized when no tokenization of them could fit."""
        if isinstance(text, str) and len(text) > 1 << 20:
            fewest = len(text) // max(map(len, self.tokenizer.vocabulary.tokens))
            if fewest > self.max_context:
                raise self._too_long(f"{len(text):,} characters, and so at least {fewest:,} tokens")

    def _too_long(self, size: str) -> MonokernelError:
        return MonokernelError(
            f"The prompt has {size}, but the context holds {self.max_context:,}. Shorten it, or raise "
            "max_context (-c)."
        )

    def _checked_ids(self, ids: object) -> list[int]:
        if self._runner.closed:
            raise MonokernelError("This engine is closed. Open a new one.")
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise MonokernelError(
                f"Expected a list of token ids, not {reprlib.repr(ids)}. `generate` also takes text or a "
                "list of messages."
            )
        tokens, vocab = list(ids), self.config.vocab
        if not tokens:
            raise MonokernelError("The prompt is empty, and the model needs at least one token to go on.")
        if len(tokens) > self.max_context:
            raise self._too_long(f"{len(tokens):,} tokens")
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocab:
            return tokens
        return [checks.integer(f"The token id at index {i}", t, 0, vocab - 1) for i, t in enumerate(tokens)]
