"""Reads text as its author typed it, whichever editor saved it."""

from __future__ import annotations

import codecs
import io
import json
import os
import select
import sys
from collections.abc import Iterator
from itertools import chain
from typing import cast

from monokernel import progress
from monokernel.errors import MonokernelError

MAX_TEXT_BYTES = 64 << 20
_LONGEST_BOM = 4
_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."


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
    codec = _codec(data, name, encoding)
    try:
        text = data.decode(codec).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise MonokernelError(
            f"{name} is not valid {codec.upper()}: see byte {error.start:,} (0x{data[error.start]:02X}). "
            f"{_REMEDY}"
        ) from error
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(encoding: str | None = None) -> Iterator[str]:
    """The lines of stdin as they arrive, read as `read_text` reads, and without their ends."""
    if not sys.stdin:
        return
    name, stdin = "Standard input", cast(io.BufferedIOBase, sys.stdin.buffer)
    first = stdin.read1()
    if len(first) < _LONGEST_BOM and b"\n" not in first:
        first += stdin.readline(_LONGEST_BOM - len(first))
    codec = _codec(first, name, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    line, mark = "", "\ufeff"
    for data in chain([first], iter(stdin.read1, b""), [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            raise MonokernelError(f"{name} is not valid {codec.upper()}. {_REMEDY}") from error
        *ends, rest = text.removeprefix(mark).split("\n")
        for end in ends:
            yield line + end
            line = ""
        line += rest
        mark = "" if text else mark
        if len(line) > MAX_TEXT_BYTES:
            raise MonokernelError(f"{name} has a line over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    if line:
        yield line


def notice_unread_stdin(remedy: str) -> None:
    """Call this after all reading. It takes nothing and never waits: stdin may be a calling script's."""
    if not sys.stdin or sys.stdin.isatty():
        return
    stdin = sys.stdin.buffer
    if stdin.seekable():
        position = stdin.tell()
        unread = stdin.seek(0, os.SEEK_END) > position
        stdin.seek(position)
    else:  # A pipe that is still open counts, since its writer may be slow.
        pipe = select.poll()
        pipe.register(stdin, select.POLLIN)
        unread = pipe.poll(0) != [(stdin.fileno(), select.POLLHUP)]
    if unread:
        progress.notice(f"Standard input was not read. {remedy}")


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


def _codec(data: bytes, name: str, encoding: str | None) -> str:
    # Despite its module, this suits any text without NULs: it gives what a BOM names, and else UTF-8.
    codec = encoding or json.detect_encoding(data)
    if not encoding and b"\0" in data and codec not in ("utf-8-sig", "utf-16", "utf-32"):
        raise MonokernelError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8, "
            "or name its encoding, as in --encoding utf-16-le."
        )
    try:
        "".encode(codec)
    except (LookupError, ValueError) as error:
        raise MonokernelError(f"There is no text encoding {codec!r}. Try utf-8 or cp1252.") from error
    return encoding or codec.removesuffix("-sig")
