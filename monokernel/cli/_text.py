"""Reads text as its author typed it, whichever editor saved it."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Iterator
from typing import cast

from monokernel.errors import MonokernelError

MAX_TEXT_BYTES = 64 << 20
_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str, encoding: str | None = None, *, keep_line_ends: bool = False) -> str:
    """The text of a file, or of stdin for "-", without a BOM and with every line end as \\n."""
    name = "Standard input" if path == "-" else path
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise MonokernelError(f"{name} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise MonokernelError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a part of it.")
    text = _decode(data, name, encoding).removeprefix("\ufeff")
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(encoding: str | None = None) -> Iterator[str]:
    """The lines of stdin as they arrive, read as `read_text` reads, and without their ends."""
    if not sys.stdin:
        return
    name, read = "Standard input", cast(io.BufferedIOBase, sys.stdin.buffer).read1
    data = read()
    while data and any(mark.startswith(data) for mark, _ in _BYTE_ORDER_MARKS) and (more := read()):
        data += more
    encoding = _encoding(data, name, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    pieces: list[str] = []
    size, first = 0, True
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            raise MonokernelError(f"{name} is not valid {encoding.upper()}. {_REMEDY}") from error
        *ends, rest = (text.removeprefix("\ufeff") if first else text).split("\n")
        for end in ends:
            yield "".join([*pieces, end])
            pieces, size = [], 0
        pieces.append(rest)
        size, first = size + len(rest), first and not text
        if size > MAX_TEXT_BYTES:
            raise MonokernelError(f"{name} has a line over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        if not data:
            yield from ["".join(pieces)] if size else []
            return
        data = read()


def argument_text(name: str, text: str) -> str:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(text).decode()
        except UnicodeError as error:
            raise MonokernelError(f"{name} is not valid UTF-8. Check the terminal's encoding.") from error
    return text


def write_text(text: str) -> None:
    """Write to stdout at once, in UTF-8 whatever the locale, with escape sequences left as they are."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _encoding(data: bytes, name: str, encoding: str | None) -> str:
    encoding = encoding or next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:
        raise MonokernelError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8, "
            "or name its encoding, as in --encoding utf-16-le."
        )
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise MonokernelError(f"There is no text encoding {encoding!r}. Try utf-8 or cp1252.") from error
    return encoding or "utf-8"


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    encoding = _encoding(data, name, encoding)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise MonokernelError(
            f"{name} is not valid {encoding.upper()}: see byte {error.start:,} (0x{data[error.start]:02X}). "
            f"{_REMEDY}"
        ) from error
