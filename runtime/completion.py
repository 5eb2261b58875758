"""What a generation gives back."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from monokernel.runtime.backends.interface import Logprobs

FinishReason = Literal["eos", "stop", "max_tokens", "context_full", "cancelled"]
#: {"id": str, "name": str, "arguments": dict}
ToolCall = dict[str, Any]


@dataclass(slots=True)
class Chunk:
    """A piece of a reply. Each field of the chunks joins to that field of the completion.

    Text is held back while a character is incomplete, or a stop string, a tag or a call may be starting.
    """

    text: str
    token_ids: list[int]
    reasoning: str = ""
    #: Whole calls, each in the chunk that ends it.
    tool_calls: list[ToolCall] = field(default_factory=list)
    #: One for each of `token_ids`, if they were asked for.
    logprobs: list[Logprobs] | None = None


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
    #: The tokens after the first over `decode_s`, or None if there was none.
    decode_tokens_per_s: float | None


@dataclass(frozen=True, slots=True)
class Completion:
    """A finished reply."""

    text: str
    #: Without the end or stop token that finished the reply; with the tokens that spelled a stop string.
    token_ids: list[int]
    #: A reply to messages is parsed. Any other has all of its text in `text`.
    reasoning: str
    tool_calls: list[ToolCall]
    #: One for each of `token_ids`, if they were asked for.
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason
    prompt_tokens: int
    #: Prompt tokens whose KV was reused.
    cached_tokens: int
    #: Forward passes after the prompt. The prompt's last pass gives the first token.
    #: Tokens that a grammar forces share passes.
    steps: int
    #: Tokens that speculation proposed, and those of them that proved right.
    drafted: int
    accepted: int
    model: str
    device: str
    timings: Timings
    #: The one of `stop` that ended the reply, if any did.
    stop_string: str | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of a conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    return Chunk(
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.token_ids],
        "".join(chunk.reasoning for chunk in chunks),
        [call for chunk in chunks for call in chunk.tool_calls],
        [entry for chunk in chunks for entry in chunk.logprobs or ()],
    )


def assistant_message(text: str, reasoning: str, tool_calls: list[ToolCall]) -> dict[str, Any]:
    extras = {"reasoning_content": reasoning, "tool_calls": deepcopy(tool_calls)}
    return {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}
