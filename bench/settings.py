"""What to measure, and on what. The defaults are those of the published tables."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from monokernel.errors import MonokernelError
from monokernel.kernel.tuning import Tuning, default_tuning


@dataclass(frozen=True, slots=True)
class Settings:
    model: str = "synthetic:qwen3-1.7b"
    #: "cuda" or "cpu".
    device: str = "cuda"
    commit: str | None = None
    #: Fields of `Tuning` that differ from the card's default.
    tuning: dict[str, int] = field(default_factory=dict)
    batches: tuple[int, ...] = (1, 2, 4, 8, 10, 16)
    #: In rising order. The first is the headline: `decode` times it for longer, and the other parts use it.
    contexts: tuple[int, ...] = (256, 1024, 2048, 3072, 4096)
    steps: int = 128
    #: In rising order. `compare` uses the last.
    prompts: tuple[int, ...] = (256, 3072)
    repeats: int = 3
    #: The batch that `compare` and `trace` measure beside one user.
    users: int = 10
    #: llama-bench, or its folder.
    peer: str | None = None
    probe_mib: int = 2048
    probe_rounds: int = 2000
    tune_seconds: int = 120
    #: A synthetic model's GGUF, once it has been exported.
    exported: str | None = None

    def tuning_for(self, arch: int) -> Tuning:
        changes: dict[str, Any] = self.tuning
        return replace(default_tuning(arch), **changes)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
        }
        return cls(**values)


def parse_tuning(text: str) -> dict[str, int]:
    """Read "depth=6,tagged=0"."""
    kinds = {knob: type(value) for knob, value in asdict(Tuning()).items()}
    changes = {}
    for item in filter(None, text.split(",")):
        name, _, value = (word.strip() for word in item.partition("="))
        if name not in kinds or not (value.isdecimal() and len(value) < 10):
            raise MonokernelError(f"{item!r} is not KNOB=NUMBER, with KNOB one of {', '.join(kinds)}.")
        changes[name] = kinds[name](int(value))
    return changes
