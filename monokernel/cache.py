"""The cache folder, and writes that leave either a whole file or none."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monokernel.errors import MonokernelError


def cache_dir() -> Path:
    """`MONOKERNEL_CACHE`, else `monokernel` in the user's cache folder. The first write creates it."""
    if chosen := os.environ.get("MONOKERNEL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` only if the block completes."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise MonokernelError(f"Cannot write {path}: it is not a regular file. Name a file to write.")
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        cached = target.is_relative_to(os.path.realpath(cache_dir()))
        remedy = "Set MONOKERNEL_CACHE to" if cached else "Choose"
        raise MonokernelError(
            f"Cannot write {path}: {error.strerror or error}. {remedy} a writable folder with room."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data`, creating any missing folders. Readers see the old file or the new, never a part."""
    with replacing(path) as temporary:
        temporary.write_bytes(data)
