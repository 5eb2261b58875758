"""The cache folder, and writes that leave either a whole file or none."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monokernel.cleanup import locked, unwinding_on_signals
from monokernel.errors import MonokernelError

_UNFINISHED = re.compile(r"\.(?P<name>.*)\.[0-9a-f]{12}\.(?:part|lock)", re.S)
#: Of a file's name, in its temporary one. Even at four bytes each, that stays within a name's 255.
_NAME_CHARACTERS = 40


def cache_dir() -> Path:
    """`MONOKERNEL_CACHE`, else `monokernel` in the user's cache folder. The first write creates it."""
    if chosen := os.environ.get("MONOKERNEL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path`, and its permissions, if the block completes.

    A lock beside it shows that its writer lives. What a killed writer left goes at the next write.
    """
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise MonokernelError(f"Cannot write {path}: it is not a regular file. Name a file to write.")
    temporary = target.with_name(f".{target.name[:_NAME_CHARACTERS]}.{os.urandom(6).hex()}.part")
    with writing(path), unwinding_on_signals(), locked(temporary.with_suffix(".lock")):
        _remove_abandoned(target)
        try:
            existed = target.exists()
            temporary.touch(0o600 if existed else 0o666, exist_ok=False)
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            if existed:
                _copy_permissions(target, temporary)
            temporary.replace(target)
        finally:
            with suppress(OSError):
                temporary.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data`, creating any missing folders. Readers see the old file or the new, never a part."""
    with replacing(path) as temporary:
        temporary.write_bytes(data)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make the folder of `path`, and explain any failure to write there."""
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        remedy = "Set MONOKERNEL_CACHE to" if _is_cached(target) else "Choose"
        raise MonokernelError(
            f"Cannot write {path}: {error.strerror or error}. {remedy} a writable folder with room."
        ) from error


def _is_cached(target: Path) -> bool:
    return target.is_relative_to(os.path.realpath(cache_dir()))


def _remove_abandoned(target: Path) -> None:
    """In a user's folder only this target's. In the cache any, since a name there may never come again."""
    any_name = _is_cached(target)
    with suppress(OSError):
        for found in filter(None, map(_UNFINISHED.fullmatch, os.listdir(target.parent))):
            if any_name or found["name"] == target.name[:_NAME_CHARACTERS]:
                left = target.with_name(found[0])
                with suppress(OSError), locked(left.with_suffix(".lock")) as alone:
                    if alone:
                        left.with_suffix(".part").unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Where they cannot be copied, the new file stays private."""
    with suppress(OSError):
        status = old.stat()
        # Only root may give a file away. The mode is for the old group, so it is not copied without that.
        os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copystat(old, new)  # With any access control list.
        os.utime(new)
