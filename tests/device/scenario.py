"""Every path of the kernel in a few launches, for sanitizers, the race check and the mutants."""

from dataclasses import replace

from monokernel.runtime.device import Row, Sampling
from monokernel.runtime.sampling import sample
from tests.device.drive import assert_close, reference, room, rows_of, run, some_tokens

SAMPLINGS = [
    Sampling(),
    Sampling(2.0, seed=1),
    Sampling(2.0, top_k=20, top_p=0.8, seed=2),
    Sampling(9.0, top_k=300, top_p=0.8, seed=3),
    Sampling(3.0, top_p=0.6, min_p=0.01, seed=4),
    Sampling(9.0, top_k=280, seed=5),
    Sampling(9.0, min_p=0.01, seed=6),
]


def take_every_path(open_device, weights):
    """`open_device` takes a capacity and end tokens."""
    capacity = room(len(SAMPLINGS) + 1, 64)
    device, oracle = open_device(capacity, ()), reference(weights, capacity)

    # A prefill in both builds, across a page and a split, and then one row alone.
    tokens = some_tokens(34)
    for rows in rows_of(tokens[:16]), rows_of(tokens[16:29], start=16):
        assert run(device, rows) == run(oracle, rows)
    for rows in rows_of(tokens[29:33], start=29), rows_of(tokens[33:], start=33):
        assert_close(device.logits(rows), oracle.logits(rows))

    # A burst of every kind of sampling, whose first step also carries a prompt.
    rows = [Row(slot, 0 if slot else 34, 5, sampling) for slot, sampling in enumerate(SAMPLINGS)]
    first, second = run(device, [*rows_of(tokens[:6], slot=len(SAMPLINGS)), *rows], 2)
    oracle.logits(rows)
    rows = [replace(row, position=row.position + 1, token=t) for row, t in zip(rows, first, strict=True)]
    logits = device.logits(rows)
    assert_close(logits, oracle.logits(rows))
    assert second == [sample(x, row.sampling, row.position) for x, row in zip(logits, rows, strict=True)]

    # A burst that crosses into a new split, and one that ends early while the feeders are ahead.
    whole = run(device, [Row(0, 30, 5, SAMPLINGS[1])], 4)
    assert len(whole) == 4
    rows = [Row(0, 0, 5, SAMPLINGS[1])]
    whole = run(device, rows, 2)
    assert run(open_device(capacity, whole[1]), rows, 40) == whole
