"""Reads request bodies, within limits on the memory that they take and on the time to parse one."""

from __future__ import annotations

import asyncio
import json
import reprlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from starlette.requests import ClientDisconnect, Request

from monokernel.errors import PromptTooLongError
from monokernel.runtime.server.errors import ApiError, disconnected, invalid
from monokernel.runtime.server.job import Json

#: A body up to this size is always taken, and is parsed with no look at what it holds.
_ORDINARY_BYTES = 64 << 10
#: All larger bodies together may take this many times the limit on one, and at least this much.
_BODIES, _LEAST_BUDGET = 10, 160 << 20
#: What a parsed value counts as, beyond its text.
_VALUE_BYTES = 32
#: The longest wait for more of a body.
_STALL_SECONDS = 60.0
#: In one body. All values but numbers, with the names of fields, are "others"; containers are among those.
_MOST_VALUES, _MOST_OTHERS, _MOST_CONTAINERS = 1_200_000, 400_000, 100_000
#: In one object, which `json` and pydantic each go through without giving up the GIL.
_MOST_NAMES = 20_000
#: So much of a body is looked through in one go.
_PIECE_BYTES = 256 << 10
#: Outside strings, `u` is in null and true, and `s` in false.
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{},:us'))
_ONE_BRACE = bytes.maketrans(b"{", b"}")


@dataclass(slots=True, eq=False)
class Share:
    """One request's part of the budget, in bytes."""

    size: int = 0


class Uploads:
    """It lives on the event loop."""

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._budget, self._used = max(_BODIES * max_body, _LEAST_BUDGET), 0
        self._timers: set[asyncio.Timeout] = set()
        self._abandoned: ApiError | None = None

    @contextmanager
    def share(self) -> Iterator[Share]:
        """Hold it for as long as the body, or what was parsed from it."""
        share = Share()
        try:
            yield share
        finally:
            self._used -= share.size

    async def read(self, request: Request, share: Share) -> bytearray:
        body, limit = bytearray(), self._max_body
        too_large = f"The body exceeds {limit:,} bytes. Shorten it, or raise --max-body."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        pieces = request.stream()
        while piece := await self._next(pieces):
            if len(body) + len(piece) > limit:
                raise ApiError(413, too_large)
            body += piece
            if len(body) > _ORDINARY_BYTES:
                self._grow(share, len(body))
        return body

    async def weigh(self, body: bytearray, share: Share) -> None:
        """Refuse a body that would take too long to parse, or too much memory afterwards."""
        if len(body) > _ORDINARY_BYTES:
            self._grow(share, len(body) + _VALUE_BYTES * await asyncio.to_thread(_count_values, body))

    def abandon_all(self, why: ApiError) -> None:
        self._abandoned = why
        for timer in self._timers:
            if not timer.expired():
                timer.reschedule(0)

    async def _next(self, pieces: AsyncIterator[bytes]) -> bytes:
        if self._abandoned:
            raise self._abandoned.copy()
        try:
            async with asyncio.timeout(_STALL_SECONDS) as timer:
                self._timers.add(timer)
                try:
                    return await anext(pieces)
                finally:
                    self._timers.remove(timer)
        except ClientDisconnect:
            raise disconnected() from None
        except TimeoutError:
            stalled = ApiError(408, f"No more of the body came in {_STALL_SECONDS:g} s. Send it again.")
            raise self._abandoned.copy() if self._abandoned else stalled from None

    def _grow(self, share: Share, size: int) -> None:
        if self._used + size - share.size > self._budget:
            message = (
                f"The requests in progress fill the {self._budget:,} bytes that their bodies may take. "
                "Try again shortly, or raise --max-body."
            )
            raise ApiError(429, message, code="queue_full")
        self._used += size - share.size
        share.size = size


def parse(body: bytearray) -> Json:
    """`json` keeps the GIL except while it calls Python, so for a large body it is given calls to make."""
    hooks: Json = {}
    if len(body) > _ORDINARY_BYTES:
        hooks = {"object_hook": lambda value: value, "parse_int": lambda digits: int(digits)}
        hooks |= dict.fromkeys(("parse_float", "parse_constant"), lambda digits: float(digits))
    try:
        value = json.loads(body, **hooks)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise invalid(None, f"The body must be a JSON object, not {reprlib.repr(value)}.")
    return value


def _count_values(body: bytearray) -> int:
    """By the punctuation outside strings. Raises PromptTooLongError past a limit."""
    counts, in_string, escape = np.zeros(128, np.int64), False, b""
    run = names = 0  # The colons since the last brace, and the most that lay between two.
    for start in range(0, len(body), _PIECE_BYTES):
        piece = (escape + body[start : start + _PIECE_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if piece.endswith(b"\\") else b""
        if len(marks := np.frombuffer(piece.translate(None, _NOT_MARKS), np.uint8)):
            inside = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
            marks, in_string = marks[~inside], bool(inside[-1])  # Of a string, its last quote is left.
            counts += np.bincount(marks, minlength=128)
            runs = [len(colons) for colons in marks.tobytes().translate(_ONE_BRACE, b'"[,us').split(b"}")]
            runs[0] += run
            run, names = runs[-1], max(names, max(runs))
    counts[[ord("{"), ord(":")]] = 0
    commas, containers = int(counts[ord(",")]), int(counts[ord("[")] + counts[ord("}")])
    for count, limit, what in (
        (containers, _MOST_CONTAINERS, "lists and objects"),
        (int(counts.sum()) - commas, _MOST_OTHERS, "names and values that are not numbers"),
        (commas + containers, _MOST_VALUES, "JSON values"),
        (names, _MOST_NAMES, "names in one object"),
    ):
        if count > limit:
            raise PromptTooLongError(
                f"The request has {count:,} {what}, and the limit is {limit:,}. Shorten it."
            )
    return commas + containers
