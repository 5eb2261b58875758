"""The kernel's choices that only a measurement can settle, and their defaults for each architecture."""

from __future__ import annotations

from dataclasses import dataclass, replace

from monokernel.errors import MonokernelError

WARP_COUNTS = (4, 6, 8, 10, 12)
SPLITS = (64, 128, 256)
#: The architectures whose default was chosen by timing a card.
MEASURED = (90,)
#: Names that `--tuning` and `--knobs` accept and that change nothing, each with what the kernel does.
RETIRED = {
    "bulk_feed": "weights go through registers, which was faster on an H100",
    "scout_rows": "from two rows on, a warp watches one packet before it loads its input",
    "kv_ahead": "each block prefetches two of attention's work items",
}
MAX_CHUNK_BYTES = 8192


@dataclass(frozen=True, slots=True)
class Tuning:
    #: Readers poll tagged packets. Otherwise a grid barrier follows every stage.
    tagged: bool = False
    #: Consumer warps. They share out each tile's inputs, and an SM's registers.
    warps: int = 8
    #: Positions that a block attends to at a time. Short splits spread a context over more blocks. Long ones
    #: take fewer barriers and leave less to merge.
    split: int = 128
    #: Bytes in one copy into the ring, and producer warps, each with one copy in flight.
    chunk_bytes: int = 4096
    depth: int = 4
    #: Decode a stage's first weights while waiting for its input.
    decode_early: bool = False
    #: A cap on shared memory, whose remainder is the L1 cache. It gives any card the small ring of a T4.
    shared_kib: int = 227
    #: Output tiles between two block barriers.
    pass_tiles: int = 6
    #: Nanoseconds of sleep after a poll that failed.
    poll_pause: int = 0
    #: With one row and a short context, the output projection merges attention's splits.
    merge_late: bool = False
    #: While the consumers wait for weights, a producer also asks L2 for the chunk this many ahead.
    weights_ahead: int = 0
    #: When L2 is asked for the next layer's first KV: 0 in attention, 1 after it, 2 before the down
    #: projection. With 1 and 2, it is also asked for each later work item a round ahead.
    kv_prefetch: int = 0
    #: The producers lend the consumers the registers that they do not need, on sm_90.
    lend_registers: bool = False
    #: Of each projection's input, so that fewer blocks poll each.
    copies: int = 1
    #: Use sm_75's `m16n8k8` on any card, to test it there.
    turing_mma: bool = False
    #: Wide prefill multiplies with sm_90's `wgmma`. Where the first-use check runs, it decides instead.
    wgmma: bool = False
    #: Record time stamps.
    trace: bool = False

    def __post_init__(self) -> None:
        rules = {
            f"chunk_bytes is a multiple of 512, up to {MAX_CHUNK_BYTES}": self.chunk_bytes
            in range(512, MAX_CHUNK_BYTES + 1, 512),
            f"warps is one of {WARP_COUNTS}": self.warps in WARP_COUNTS,
            f"split is one of {SPLITS}": self.split in SPLITS,
            "depth is from 1 to 4": 1 <= self.depth <= 4,
            "pass_tiles is 2, 4, 6 or 8": self.pass_tiles in (2, 4, 6, 8),
            "shared_kib is at least 64": self.shared_kib >= 64,
            "poll_pause is not negative": self.poll_pause >= 0,
            "weights_ahead is from 0 to 32": 0 <= self.weights_ahead <= 32,
            "kv_prefetch is 0, 1 or 2": self.kv_prefetch in (0, 1, 2),
            "copies is 1, 2 or 4": self.copies in (1, 2, 4),
        }
        for rule, holds in rules.items():
            if not holds:
                raise MonokernelError(f"This tuning breaks the rule that {rule}: {self}")

    @property
    def summation_order(self) -> tuple[int, ...]:
        """Tunings that agree in this give the same bits."""
        return self.warps, self.split, self.turing_mma

    @property
    def plain(self) -> Tuning:
        """The forms that assume least. They give the same bits, and run on the same uploaded weights.

        So `warps` and `pass_tiles`, which lay out the tapes, stay. A chunk may shrink but not grow, since the
        allocation ends one chunk past the last tape.
        """
        return replace(
            self,
            tagged=False,
            decode_early=False,
            merge_late=False,
            poll_pause=0,
            weights_ahead=0,
            kv_prefetch=0,
            lend_registers=False,
            copies=1,
            chunk_bytes=min(self.chunk_bytes, Tuning().chunk_bytes),
        )


def default_tuning(arch: int) -> Tuning:
    """sm_90's is measured on an H100. The others follow from each card's bandwidth and shared memory."""
    if arch == 90:
        return Tuning(tagged=True, chunk_bytes=6144, poll_pause=200, decode_early=True, merge_late=True)
    plain = Tuning(pass_tiles=2 if arch == 75 else 6 if arch in (80, 100) else 4)
    if arch in (80, 120):  # An A100 or a 5090 streams a layer so fast that the waits matter.
        return replace(plain, tagged=True, chunk_bytes=6144, decode_early=True, merge_late=True)
    return plain
