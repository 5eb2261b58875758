"""Map a GGUF file, or all the parts of a split one, into memory."""

from __future__ import annotations

import mmap
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from monokernel.errors import MonokernelError
from monokernel.loader.gguf.header import Buffer, parse_header
from monokernel.loader.gguf.metadata import Metadata

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I | re.S)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor in its file's encoding. `shape` is outermost first and `data` is flat."""

    name: str
    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file as it was when it was mapped."""

    path: Path
    status: os.stat_result

    def check(self) -> None:
        """A map shows whatever is written to its file later. One that is removed or renamed over is safe."""
        try:
            now, then = self.path.stat(), self.status
        except OSError:
            return
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise MonokernelError(
                f"{self.path} changed while it was being loaded. Wait until it is written, and load it again."
            )


@dataclass(frozen=True, slots=True, eq=False)
class GgufFile:
    """The metadata of a model's first part, and the tensors of all its parts."""

    path: Path
    metadata: Metadata
    tensors: dict[str, Tensor]
    stamps: tuple[Stamp, ...]


def part_names(name: str) -> list[str]:
    """The names of all the parts of the split file that `name` belongs to, or just `name`."""
    if not (match := _PART.fullmatch(name)) or not int(match["count"]):
        return [name]
    stem, count, suffix = match["stem"], match["count"], match["suffix"]
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def map_file(path: Path) -> Buffer:
    """A read-only view of a whole regular file."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise MonokernelError(f"{path} is not a regular file. Save the model to a file and name that.")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except OSError as error:
        raise MonokernelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def open_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Open a GGUF file. Any part of a split file stands for the whole."""
    named = _open_part(Path(path))
    count = named.metadata.integer("split.count", 1)
    if count <= 1:
        return named

    paths = [named.path.with_name(name) for name in part_names(named.path.name)]
    if len(paths) != count:
        raise MonokernelError(
            f"{path} is one of {count} parts, but its name does not lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    if missing := [part.name for part in paths if not os.path.exists(part)]:
        raise MonokernelError(
            f"{path} is one of {count} parts, and its folder lacks {', '.join(missing[:5])}. "
            "Download every part."
        )
    return _join([named if part == named.path else _open_part(part) for part in paths])


def _open_part(path: Path) -> GgufFile:
    buffer = map_file(path)
    stamp = Stamp(path.absolute(), path.stat())
    header = parse_header(buffer, str(path))
    data = np.frombuffer(buffer, np.uint8)[header.data_start :]
    tensors = {
        info.name: Tensor(info.name, info.encoding.name, info.shape, data[info.offset :][: info.size])
        for info in header.tensors
    }
    return GgufFile(path, header.metadata, tensors, (stamp,))


def _join(parts: list[GgufFile]) -> GgufFile:
    first = parts[0]
    tensors: dict[str, Tensor] = {}
    for number, part in enumerate(parts):
        if part.metadata.integer("split.no") != number or tensors.keys() & part.tensors.keys():
            raise MonokernelError(
                f"{part.path} is not part {number + 1} of this model. Download every part again."
            )
        tensors |= part.tensors
    expected = first.metadata.integer("split.tensors.count", len(tensors))
    if expected != len(tensors):
        raise MonokernelError(
            f"The parts of {first.path} hold {len(tensors)} tensors, not {expected}. "
            "Download every part again."
        )
    return GgufFile(first.path, first.metadata, tensors, tuple(part.stamps[0] for part in parts))
