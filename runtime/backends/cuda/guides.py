"""The host's end of the slots' guides, which a running kernel reads from mapped memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from monokernel.jit.formats import ceil_div
from monokernel.jit.plan import Plan
from monokernel.jit.structs import guide_struct
from monokernel.limits import MAX_DRAFT, MAX_FORCED
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.interface import Guide, Row, Sampling

#: Polls for which a step waits for a mask. Each crosses the bus, which takes a microsecond or two.
_POLLS_ALONE, _POLLS_BESIDE_OTHERS = 2048, 64


def patience(samplers: Sequence[Sampling]) -> int:
    """A stall costs its row a step, and a wait costs every row. So free rows wait only briefly."""
    return _POLLS_ALONE if all(how.guided for how in samplers) else _POLLS_BESIDE_OTHERS


class Guides:
    def __init__(self, gpu: Gpu, plan: Plan, slots: int) -> None:
        struct = guide_struct(plan)
        view, self.address = gpu.allocate_mapped(slots * struct.dtype.itemsize)
        self._words = view.cast("I")
        self._stride = struct.dtype.itemsize // 4
        self._tag, self._forced, self._mask = (struct.offset(name) // 4 for name in ("tag", "forced", "mask"))
        self._vocab, self._mask_words = plan.config.vocab, ceil_div(plan.config.vocab, 32)
        self._known = dict.fromkeys(range(slots), Guide(0))
        self._fence = threading.Lock()

    def write(self, slot: int, guide: Guide) -> None:
        forced, mask, length = guide.forced, guide.mask, guide.length
        if (
            slot not in self._known
            or len(forced) > MAX_FORCED
            or not all(0 <= t < self._vocab for t in forced)
        ):
            raise ValueError(f"Slot {slot} cannot be forced to {forced}.")
        words, first = self._words, slot * self._stride
        with self._fence:
            for position, token in enumerate(forced, length - len(forced)):
                words[first + self._forced + position % MAX_FORCED] = token
            if mask is not None:
                words[first + self._mask : first + self._mask + self._mask_words] = mask.data
        # Python has no fence, and ARM reorders stores, but none across a release and then an acquire.
        with self._fence:
            words[first + self._tag] = 2 * length + (mask is not None)
        self._known[slot] = guide

    def forced_after(self, row: Row) -> tuple[int, list[int]]:
        """A Forced struct for a row that begins a burst. The kernel checks no index, so this does."""
        guide, padding = self._known[row.slot], [0] * MAX_DRAFT
        if not (row.sampling and row.sampling.guided):
            return 0, padding
        if not 0 <= (count := guide.length - row.position - 1) <= len(guide.forced):
            raise ValueError(f"{row} does not lead up to its slot's guide.")
        return count, [*guide.forced[len(guide.forced) - count :], *padding][:MAX_DRAFT]

    def close(self) -> None:
        """Call it before the memory is freed, so that a late access fails in Python."""
        self._words.release()
