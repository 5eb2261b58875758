"""llama-server's `/tokenize` and `/detokenize`."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from monokernel.errors import PromptTooLongError
from monokernel.loader.text import bulk
from monokernel.loader.text.tokenizer import check_text
from monokernel.runtime.params import MAX_CONTEXT
from monokernel.runtime.server.body import Body, only
from monokernel.runtime.server.errors import invalid
from monokernel.runtime.server.job import Json, Served
from monokernel.runtime.server.protocol import Query


class _Text(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # Ignoring vLLM's names would answer that their text has no tokens.
    prompt: Annotated[Any, only(remedy="Send the text as content.")] = None
    messages: Annotated[Any, only(remedy="Use /v1/messages/count_tokens.")] = None

    ignored = ("model",)


class Tokenize(Query):
    path = "/tokenize"

    def __init__(self, body: Json, served: Served) -> None:
        self._request, self._tokenizer = _Text.read(body, served), served.engine.tokenizer

    async def answer(self) -> Json:
        return {"tokens": await asyncio.to_thread(self._tokens)}

    def _tokens(self) -> list[Any]:
        request, tokenizer = self._request, self._tokenizer
        check_text(request.content)
        too_long = invalid("content", f"content has more than {MAX_CONTEXT:,} tokens. Send it in parts.")
        try:
            bulk.check_texts([request.content], MAX_CONTEXT, tokenizer.encode)
        except PromptTooLongError:
            raise too_long from None
        parts = tokenizer.split_markers(request.content) if request.parse_special else [request.content]
        ids = tokenizer.encode_parts(parts)
        if len(ids) > MAX_CONTEXT:
            raise too_long
        if request.add_special:
            ids = tokenizer.with_bos(ids)
        if not request.with_pieces:
            return ids
        pieces = {token: partial(self._piece, token) for token in set(ids)}
        return [pieces[token] for token in ids]

    def _piece(self, token: int) -> Json:
        data = self._tokenizer.token_bytes(token, special=True)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}


class _Ids(Body):
    tokens: list[int] = Field(default_factory=list, fail_fast=True)

    ignored = ("model",)


class Detokenize(Query):
    path = "/detokenize"

    def __init__(self, body: Json, served: Served) -> None:
        self._ids, self._tokenizer = _Ids.read(body, served).tokens, served.engine.tokenizer
        if len(self._ids) > MAX_CONTEXT:
            raise invalid("tokens", f"tokens has more than {MAX_CONTEXT:,} ids. Send them in parts.")

    async def answer(self) -> Json:
        return {"content": await asyncio.to_thread(self._text)}

    def _text(self) -> str:
        """Unlike `decode`, it keeps a first space, so that the texts of two lists join."""
        stream = self._tokenizer.stream(special=True)
        return "".join([*(stream.push(token) for token in self._ids), stream.flush()])


ENDPOINTS = (Tokenize, Detokenize)
