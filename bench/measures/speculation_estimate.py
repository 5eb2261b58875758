"""What drafts would gain: counts of steps and rows, priced with what such steps cost on an H100.

Drafts never change a reply, so the counts for any number of users follow from the replies' tokens alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from monokernel.limits import MAX_ROWS, NARROW_ROWS
from monokernel.runtime.backends.interface import Sampling
from monokernel.runtime.backends.reference.drafting import Text, last_position, share_rows

# Mean microseconds for Qwen3-1.7B in Q4_0 at 256 tokens of context, from bench/results/h100-80gb-hbm3.
_STEP_FOR_USERS = {1: 534, 2: 567, 4: 620, 8: 754, 10: 902, 16: 1092}
_SEARCH = 7
#: A seventh of what a full draft adds to the search. And what the second user adds, who has KV to read.
_DRAFT_ROW, _USER_ROW = 12, 33


@dataclass(frozen=True, slots=True)
class Transcript:
    """A prompt and its reply, with the end token if there was one."""

    tokens: Sequence[int]
    prompt_tokens: int
    max_length: int


@dataclass(slots=True)
class Counts:
    """Of steps that each have a row for every user."""

    users: int = 1
    steps: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens_a_step(self) -> float:
        """For each user."""
        return 1 + self.accepted / (self.steps * self.users)

    def speed(self, *, cautious: bool = False) -> float:
        """Tokens a second, in proportion to those with no drafts.

        A step was timed with one user's search and with one full draft. The cautious estimate has the
        searches run one after another, and a draft's row cost as much as another user's.
        """
        plain = float(np.interp(self.users, list(_STEP_FOR_USERS), list(_STEP_FOR_USERS.values())))
        search, row = (_SEARCH * self.users, _USER_ROW) if cautious else (_SEARCH, _DRAFT_ROW)
        return self.tokens_a_step * plain / (plain + search + row * self.drafted / self.steps)


class _Replay:
    def __init__(self, transcript: Transcript) -> None:
        self._tokens, self._position = transcript.tokens, transcript.prompt_tokens - 1
        self._how = Sampling(lookup=True, max_length=transcript.max_length)
        self._text = Text(self._tokens, (), transcript.max_length)  # The drafter never looks ahead.

    @property
    def done(self) -> bool:
        return self._position == len(self._tokens) - 1

    def propose(self) -> tuple[int, int]:
        start, wanted = self._text.propose(self._position, self._how)
        return start, min(wanted, last_position(self._how, self._how.max_length) - self._position)

    def step(self, start: int, count: int) -> int:
        """Returns how many of the draft's tokens were accepted."""
        draft, accepted = self._text.draft(self._position, start, count), 0
        self._position += 1
        while accepted < count and not self.done and draft[accepted] == self._tokens[self._position]:
            accepted, self._position = accepted + 1, self._position + 1
        return accepted


def replay(transcripts: Sequence[Transcript], users: int) -> Counts:
    """Users take the requests in turn, round and round, until each has been served once for each user."""
    free = (NARROW_ROWS if users <= NARROW_ROWS else MAX_ROWS) - users
    queue, left, counts = map(_Replay, cycle(transcripts)), users * len(transcripts), Counts(users)
    running = [next(queue) for _ in range(users)]
    while left > 0:
        starts, wanted = zip(*(each.propose() for each in running), strict=True)
        shares = share_rows(wanted, free)
        counts.steps += 1
        counts.drafted += sum(shares)
        counts.accepted += sum(map(_Replay.step, running, starts, shares))
        running = [each for each in running if not each.done]
        left -= users - len(running)
        running += [next(queue) for _ in range(users - len(running))]
    return counts
