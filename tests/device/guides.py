"""A host for guided rows whose "grammar" is a seeded function of the position."""

from dataclasses import dataclass, field

import numpy as np

from monokernel.limits import MAX_FORCED
from monokernel.runtime.backends.interface import STALLED, Guide, Row, Sampling
from monokernel.runtime.backends.reference.sampling import sample
from tests.device.drive import logits_of


def mask_of(allowed, vocab):
    bits = np.zeros(-(-vocab // 32) * 32, bool)
    bits[list(allowed)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


@dataclass
class Follower:
    """One slot's sequence. `forced` maps a position to the run of tokens that begins there."""

    slot: int
    tokens: list
    how: Sampling
    vocab: int
    forced: dict = field(default_factory=dict)
    #: The position of its row, and the rows that it had in each step.
    position: int = 0
    rows: list = field(default_factory=list)

    def mask_at(self, position):
        """From one token to nearly all, so that some masks leave top-k fewer than it wants."""
        draw = np.random.default_rng([self.slot, position])
        count = (self.vocab // 2, 1, 5, self.vocab - 1, 40)[position % 5]
        return mask_of(draw.permutation(self.vocab)[:count], self.vocab)

    def row(self):
        return Row(self.slot, self.position, self.tokens[self.position], self.how)

    def guide(self):
        forced = self.tokens[self.position + 1 :][-MAX_FORCED:]
        return Guide(len(self.tokens), forced, self.mask_at(len(self.tokens)))

    def take(self, tokens):
        tokens = [token for token in tokens if token != STALLED]
        self.rows += [len(tokens)] * bool(tokens)
        for token in tokens:
            self.position += 1
            if self.position < len(self.tokens):
                assert token == self.tokens[self.position]
            else:
                self.tokens += [token, *self.forced.get(len(self.tokens) + 1, ())]


def follow(device, followers, burst=64, extension=0):
    """Takes each to its `max_length`, with a guide after every step. A free row ignores its guide."""
    for each in followers:
        device.set_tokens(each.slot, each.tokens)
    while live := [each for each in followers if each.position + 1 < each.how.max_length]:
        for each in live:
            device.guide(each.slot, each.guide())
        room = min(each.how.max_length - each.position - 1 for each in live)
        running = device.decode([each.row() for each in live], steps := min(burst, room))
        for step, tokens in enumerate(iter(running.read, None)):
            details = running.details()
            for index, each in enumerate(live):
                each.take(details[index].tokens if details else tokens[index : index + 1])
                device.guide(each.slot, each.guide())
            if step == 0 and steps > 1 and (more := min(extension, room - steps)):
                device.extend(more)
    return followers


def assert_follows_its_logits(device, each):
    """Scoring gives the bits that the steps had, so every token can be told exactly."""
    logits, forced = logits_of(device, each.tokens[:-1], slot=each.slot), []
    for position, token in enumerate(each.tokens[1:], 1):
        forced = forced or list(each.forced.get(position, ()))
        mask = each.mask_at(position) if each.how.guided else None
        drawn = sample(logits[position - 1], each.how, position - 1, each.tokens[:position], mask)
        assert token == (forced.pop(0) if forced else drawn)
