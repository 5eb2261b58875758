"""What to emulate, and how that reaches the library: src/driver/device.cpp reads these variables."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.emulator.cards import Card

PREFIX = "CUDA_EMULATOR_"


@dataclass(frozen=True, slots=True)
class Failure:
    """A driver call that returns `code` from its `first` use on. The call "kernel" is a running kernel."""

    call: str
    code: int
    first: int = 1

    @classmethod
    def parse(cls, text: str) -> "Failure":
        """From CALL=ERROR or CALL=ERROR@N."""
        header = (Path(__file__).parent / "src" / "common.h").read_text()
        codes = {name: int(code) for name, code in re.findall(r"X\((\w+), (\d+)\)", header)}
        found = re.fullmatch(r"(cu\w+|kernel)=(?:CUDA_ERROR_)?(\w+)(?:@([1-9]\d*))?", text)
        if not found or found[2] not in codes:
            raise ValueError(f"{text!r} is not CALL=ERROR[@N], where ERROR is one of {', '.join(codes)}")
        return cls(found[1], codes[found[2]], int(found[3] or 1))


@dataclass(frozen=True, slots=True)
class Settings:
    card: Card
    seed: int = 0
    races: bool = False
    profile: bool = False
    lines: bool = False
    driver_version: int = 13000
    failures: tuple[Failure, ...] = ()

    def environment(self, log: Path) -> dict[str, str]:
        values = asdict(self.card) | {
            "name": f"Emulated {self.card.name}",
            "log": log,
            "seed": self.seed % 2**64,
            "races": int(self.races),
            "profile": int(self.profile),
            "lines": int(self.lines),
            "driver_version": self.driver_version,
            "failures": " ".join(f"{f.call} {f.code} {f.first}" for f in self.failures),
        }
        return {PREFIX + key.upper(): str(value) for key, value in values.items()}
