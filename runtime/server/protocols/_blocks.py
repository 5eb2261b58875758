"""Responses and Messages give a reply as a list of blocks, and a stream as the opening and growth of each."""

from __future__ import annotations

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from monokernel.runtime.completion import ToolCall
from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.job import Json
from monokernel.runtime.server.protocol import Protocol, encode

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    #: For a call, whose text is its arguments in JSON.
    call: ToolCall
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blockwise(Protocol):
    """One reply. Its calls come last, so a stream adds up to the blocks of the whole response."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._calls: list[ToolCall] = []

    @abstractmethod
    def _result(self, choice: Choice) -> Json:
        """The response, once the reply is over."""

    @abstractmethod
    def _opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def _closed(self, block: Block) -> bytes: ...

    def whole(self, choices: list[Choice]) -> bytes:
        (choice,) = choices
        self.progress(choice)
        self.ending(choice)
        return self._encode(self._result(choice))

    def _encode(self, result: Json) -> bytes:
        return encode(result)

    def progress(self, choice: Choice) -> bytes:
        chunk = choice.take()
        self._calls += chunk.tool_calls
        return self._extend("reasoning", chunk.reasoning) + self._extend("text", chunk.text)

    def ending(self, choice: Choice) -> bytes:
        events = []
        for call in self._calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            events += [self._open("call", call), self._extend("call", arguments)]
        cut = ran_out(choice)
        # Clients look for an answer, even an empty one, and a history that comes back needs the turn.
        if not self._blocks or (not cut and all(block.kind == "reasoning" for block in self._blocks)):
            events.append(self._open("text", {}))
        return b"".join([*events, self._close(cut and not self._calls)])

    def _extend(self, kind: Kind, piece: str) -> bytes:
        if not piece:
            return b""
        opening = b"" if self._blocks and self._blocks[-1].kind == kind else self._open(kind, {})
        self._blocks[-1].pieces.append(piece)
        return opening + self._grown(self._blocks[-1], piece)

    def _open(self, kind: Kind, call: ToolCall) -> bytes:
        closing = self._close(False)
        self._blocks.append(Block(kind, len(self._blocks), call))
        return closing + self._opened(self._blocks[-1])

    def _close(self, cut: bool) -> bytes:
        if not self._blocks:
            return b""
        self._blocks[-1].status = "incomplete" if cut else "completed"
        return self._closed(self._blocks[-1])


def ran_out(choice: Choice) -> bool:
    """Whether the limit on its tokens, or the context's, ended the reply."""
    return choice.completion is not None and choice.completion.finish_reason in ("max_tokens", "context_full")
