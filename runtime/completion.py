"""What a generation gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["eos", "stop", "max_tokens", "context_full", "cancelled"]


@dataclass(slots=True)
class Chunk:
    """A piece of a reply. The chunks' texts join to the completion's text, and their ids to its ids.

    The text is empty while a character is incomplete or a stop string may be starting.
    """

    text: str
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class Timings:
    """Wall-clock seconds on the host. They include any time that the caller spent between chunks."""

    #: From the call to `generate` until the request had a slot.
    queued_s: float
    #: From then until its first token.
    prefill_s: float
    #: From its first token until its end.
    decode_s: float
    total_s: float
    #: `steps` over `decode_s`, or None if there was no step after the prompt.
    decode_tokens_per_s: float | None


@dataclass(frozen=True, slots=True)
class Completion:
    """A finished reply."""

    text: str
    #: Without the end token that finished the reply; with the tokens that spelled a stop string.
    token_ids: list[int]
    #: `generate` does not parse its output, so these two are empty and `text` holds all of it.
    reasoning: str
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    prompt_tokens: int
    #: Prompt tokens whose KV was reused.
    cached_tokens: int
    #: Forward passes after the prompt. The prompt's last pass gives the first token.
    steps: int
    model: str
    device: str
    timings: Timings
