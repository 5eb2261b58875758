"""What the first-use check found, kept in the cache for each card, driver and build."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from monokernel.cache import cache_dir, write_atomically
from monokernel.errors import MonokernelError
from monokernel.progress import notice

#: Raise it when the record changes, or when a check grows stricter and keeps its name.
_VERSION = 2


@dataclass(frozen=True, slots=True)
class Verdict:
    #: What went wrong, as a sentence. None if the build passed.
    failure: str | None = None
    #: What it timed, if anything.
    seconds: tuple[float, ...] = ()


#: Those that the cache would not take. They hold until the process ends.
_unwritten: dict[Path, Verdict] = {}


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def folder() -> Path:
    return cache_dir() / "checks"


class Verdicts:
    """Those of one card and driver, each under the `digest` of what was checked."""

    def __init__(self, card: Sequence[str]) -> None:
        self._card = list(card)
        self._folder = folder() / digest(json.dumps(self._card).encode())

    def path(self, key: str) -> Path:
        return self._folder / f"{key}.json"

    def load(self, key: str) -> Verdict | None:
        """None unless one is stored whole, by this version, for this very card, driver and key."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(self.path(key).read_bytes())
            if record == self._record(key, verdict := Verdict(record["failure"], tuple(record["seconds"]))):
                return verdict
        return _unwritten.get(self.path(key))

    def store(self, key: str, verdict: Verdict) -> bool:
        """Whether a later process will find it."""
        try:
            write_atomically(
                self.path(key), (json.dumps(self._record(key, verdict), indent=1) + "\n").encode()
            )
        except MonokernelError as error:
            _unwritten[self.path(key)] = verdict
            notice(f"The kernel will be checked again next time. {error}")
            return False
        return True

    def failures(self) -> Iterator[tuple[Path, str]]:
        with suppress(OSError):
            for path in sorted(self._folder.glob("*.json")):
                if (verdict := self.load(path.stem)) and verdict.failure:
                    yield path, verdict.failure

    def _record(self, key: str, verdict: Verdict) -> dict[str, object]:
        record: dict[str, object] = {
            "version": _VERSION,
            "card": self._card,
            "build": key,
            "failure": verdict.failure,
        }
        record["seconds"] = list(verdict.seconds)
        return {**record, "digest": digest(json.dumps(record).encode())}
