"""The cards that the emulator can pose as."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True, slots=True)
class Card:
    """A card's limits, which are enforced, and its clocks and bus, which are only reported."""

    name: str
    arch: int
    sms: int
    memory: int
    l2_bytes: int
    shared_per_sm: int
    shared_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    clock_khz: int
    memory_clock_khz: int
    bus_bits: int


CARDS = {
    "t4": Card("T4", 75, 40, 15 * GIB, 4 * MIB, 64 * KIB, 64 * KIB, 1024, 16, 1_590_000, 5_001_000, 256),
    "a100": Card(
        "A100", 80, 108, 40 * GIB, 40 * MIB, 164 * KIB, 163 * KIB, 2048, 32, 1_410_000, 1_215_000, 5120
    ),
    "rtx3090": Card(
        "RTX 3090", 86, 82, 24 * GIB, 6 * MIB, 100 * KIB, 99 * KIB, 1536, 16, 1_695_000, 9_751_000, 384
    ),
    "rtx4090": Card(
        "RTX 4090", 89, 128, 24 * GIB, 72 * MIB, 100 * KIB, 99 * KIB, 1536, 24, 2_520_000, 10_501_000, 384
    ),
    "h100": Card(
        "H100", 90, 132, 80 * GIB, 50 * MIB, 228 * KIB, 227 * KIB, 2048, 32, 1_980_000, 2_619_000, 5120
    ),
    "b200": Card(
        "B200", 100, 148, 180 * GIB, 126 * MIB, 228 * KIB, 227 * KIB, 2048, 32, 1_965_000, 3_996_000, 7680
    ),
    "rtx5090": Card(
        "RTX 5090", 120, 170, 32 * GIB, 96 * MIB, 100 * KIB, 99 * KIB, 1536, 24, 2_407_000, 14_001_000, 512
    ),
}

ARCHITECTURES = {f"sm_{card.arch}": card for card in CARDS.values()}
