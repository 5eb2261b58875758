"""Parse a GGUF header. No count or length in it is trusted, and no tensor is read."""

from __future__ import annotations

import math
import mmap
import struct
from array import array
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError
from monokernel.loader.gguf.encodings import Encoding, encoding_of
from monokernel.loader.gguf.metadata import LazyStrings, Metadata

Buffer = bytes | mmap.mmap

# Each limit is several times what the largest published model needs, and together they bound the parse.
MAX_KEYS = 16_384
MAX_TENSORS = 32_768
#: Items in one array, and strings in all arrays together.
MAX_ITEMS = 2_000_000
MAX_STRING_BYTES = 64 << 20
MAX_HEADER_BYTES = 256 << 20
_MAX_NAME_BYTES = 65_535
_MAX_DIMENSIONS = 4

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_read_length = struct.Struct("<Q").unpack_from


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Where a tensor lies. `shape` is outermost first, as in NumPy; GGUF lists it the other way."""

    name: str
    encoding: Encoding
    shape: tuple[int, ...]
    #: From the start of the tensor data.
    offset: int

    @property
    def size(self) -> int:
        return self.encoding.size(math.prod(self.shape))


@dataclass(frozen=True, slots=True)
class Header:
    """A checked header: its tensors lie inside the file and do not overlap."""

    metadata: Metadata
    tensors: tuple[TensorInfo, ...]
    data_start: int


def parse_header(buffer: Buffer, source: str) -> Header:
    """Parse the whole file `buffer`, which messages call `source`."""
    if buffer[:4] != b"GGUF":
        raise MonokernelError(f"{source} {_what_else(buffer[:512])}")
    reader = _Reader(buffer, source)
    _check_version(reader.scalar("I"), source)
    n_tensors = reader.count("tensors", MAX_TENSORS)
    n_keys = reader.count("metadata keys", MAX_KEYS)

    values: dict[str, Any] = {}
    for _ in range(n_keys):
        key = reader.string(_MAX_NAME_BYTES)
        if key in values:
            raise reader.corrupt(f"it has the key {key[:80]!r} twice")
        values[key] = reader.value(key[:80])
    metadata = Metadata(source, values)
    tensors = tuple(reader.tensor() for _ in range(n_tensors))

    alignment = metadata.integer("general.alignment", 32, low=1)
    if alignment.bit_count() != 1:
        raise reader.corrupt(f"its alignment of {alignment:,} is no power of two")
    header = Header(metadata, tensors, reader.position + -reader.position % alignment)
    _check_placement(header, alignment, reader)
    return header


def _what_else(start: bytes) -> str:
    """Say what a file that lacks the GGUF magic is instead."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download it again."
    if b"GGUF".startswith(start):
        return "is incomplete: it ends inside its header. Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body")):
        return "is an HTML page, not a model. Download the file itself rather than the page about it."
    if start[8:10] == b'{"':
        return "is a safetensors file, not a GGUF. Name the folder that holds it and its config.json."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the GGML format that came before GGUF. Download a GGUF of the model."
    return f"is not a GGUF file: it starts with {start[:8]!r}. Name a .gguf file."


def _check_version(version: int, source: str) -> None:
    if version and not version & 0xFFFF:
        raise MonokernelError(f"{source} is a big-endian GGUF. Download the usual little-endian file.")
    if version not in (2, 3):
        raise MonokernelError(
            f"{source} is GGUF version {version}, and only versions 2 and 3 are supported. "
            "Convert or download the model again."
        )


def _check_placement(header: Header, alignment: int, reader: _Reader) -> None:
    names: set[str] = set()
    end = 0
    for tensor in sorted(header.tensors, key=lambda tensor: tensor.offset):
        if tensor.name in names:
            raise reader.corrupt(f"it has the tensor {tensor.name[:80]!r} twice")
        if tensor.offset % alignment or tensor.offset < end:
            raise reader.corrupt(f"the tensor {tensor.name[:80]!r} is misaligned or overlaps another")
        names.add(tensor.name)
        end = tensor.offset + tensor.size
    if header.tensors and header.data_start + end > len(reader.buffer):
        raise MonokernelError(
            f"{reader.source} is incomplete: its tensors end at byte {header.data_start + end:,} "
            f"but the file has {len(reader.buffer):,}. Download it again."
        )


def _decode_strings(data: bytes, starts: NDArray[np.uint32]) -> list[str]:
    """Each string's length lies at one of `starts`. All are decoded in one call, unless one holds a NUL."""
    # MAX_HEADER_BYTES leaves a length's last byte zero, so that one stays as the separator.
    kept = np.ones(len(data), bool)
    for byte in range(7):
        kept[starts + byte] = False
    strings = str(np.frombuffer(data, np.uint8)[kept].data, "utf-8", "replace").split("\0")[1:]
    if len(strings) == len(starts):
        return strings
    bounds = pairwise([*starts.tolist(), len(data)])
    return [data[start + 8 : end].decode("utf-8", "replace") for start, end in bounds]


class _Reader:
    """A cursor that stays inside the file. What it returns is a copy, so it outlasts a change of the file."""

    def __init__(self, buffer: Buffer, source: str) -> None:
        self.buffer = buffer
        self.source = source
        self.position = 4
        self._strings = 0

    def corrupt(self, why: str) -> MonokernelError:
        return MonokernelError(f"{self.source} is corrupt: {why}. Download it again.")

    def skip(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise self.corrupt(f"its header runs past the limit of {MAX_HEADER_BYTES:,} bytes")
        if self.position > len(self.buffer):
            raise MonokernelError(
                f"{self.source} is incomplete: it ends at byte {len(self.buffer):,}, inside its header. "
                "Download it again."
            )
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.buffer, self.skip(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise self.corrupt(f"it claims a count of {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self, limit: int) -> str:
        start = self.skip(self.count("bytes in a string", limit))
        return self.buffer[start : self.position].decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string(MAX_STRING_BYTES)
        if kind != _ARRAY:
            return self.scalar(self._code(kind, key))
        kind = self.scalar("I")
        count = self.count(f"items in {key!r}", MAX_ITEMS)
        if kind == _STRING:
            return self._string_array(count)
        dtype = np.dtype("<" + self._code(kind, key))
        return np.frombuffer(self.buffer, dtype, count, self.skip(count * dtype.itemsize)).copy()

    def tensor(self) -> TensorInfo:
        name = self.string(_MAX_NAME_BYTES)
        label = f"the tensor {name[:80]!r}"
        rank = self.count(f"dimensions in {label}", _MAX_DIMENSIONS, "I")
        shape = tuple(reversed([self.count(f"items in {label}", 2**32) for _ in range(rank)])) or (1,)
        code = self.scalar("I")
        encoding = encoding_of(code)
        if encoding is None:
            raise MonokernelError(
                f"{self.source} stores {label} in type number {code}, which is unknown or retired. "
                "Use a Q4_K_M or Q4_0 file of the model."
            )
        if shape[-1] % encoding.block_weights:
            raise self.corrupt(f"{label} has rows of {shape[-1]:,}, which {encoding.name} cannot hold")
        return TensorInfo(name, encoding, shape, self.scalar("Q"))

    def _code(self, kind: int, key: str) -> str:
        if kind not in _SCALARS:
            raise self.corrupt(f"the key {key!r} holds values of type {kind}, which are no numbers or text")
        return _SCALARS[kind]

    def _string_array(self, count: int) -> LazyStrings:
        self._strings += count
        if self._strings > MAX_ITEMS:
            raise self.corrupt(f"its arrays hold more strings than the limit of {MAX_ITEMS:,}")
        # The hot loop of the parse. It checks no bounds: a bad length leaves `end` past the file.
        buffer, end, starts = self.buffer, self.position, array("I")
        try:
            for _ in range(count):
                starts.append(end)
                end += 8 + _read_length(buffer, end)[0]
        except (struct.error, OverflowError):
            end += 8
        start = self.skip(end - self.position)
        return LazyStrings(count, partial(_decode_strings, buffer[start:end], np.asarray(starts) - start))
