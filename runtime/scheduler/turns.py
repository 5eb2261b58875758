"""Whose turn it is on the device's one stream: a pass's, the steps', or a newcomer's."""

from __future__ import annotations

from enum import Enum, auto


class Turn(Enum):
    """What the last launches were. Slices and steps alternate, but for newcomers.

    Joining can take the host as long as a slice, and no token should wait for both. So a newcomer joins with
    two steps before it and one after. A slice follows those, however many newcomers there are.
    """

    #: A slice that no step waited for, and one that some step did.
    SLICE_ALONE = auto()
    SLICE = auto()
    #: The step after a slice, and any later one.
    STEP = auto()
    STEPS = auto()
    #: A step in which newcomers took a pass's turn.
    JOINED = auto()

    @property
    def admits(self) -> bool:
        return self is Turn.STEPS or self is Turn.SLICE_ALONE

    def slice_is_next(self, *, newcomers: bool) -> bool:
        return self is Turn.JOINED or (not newcomers and (self is Turn.STEP or self is Turn.STEPS))

    def after_step(self, *, pass_waits: bool, newcomers: bool) -> Turn:
        if self is Turn.SLICE or self is Turn.SLICE_ALONE:
            return Turn.STEP if pass_waits or newcomers else Turn.STEPS
        return Turn.JOINED if pass_waits and self is Turn.STEPS else Turn.STEPS
