"""How a burst ends: at its bound, at an end token, on request, on a non-finite logit, or by giving up."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_BURST, MAX_END_TOKENS, MAX_STOP_TOKENS
from monokernel.runtime.backends.interface import NON_FINITE, Row, Sampling, Span
from tests.device.builds import poisoned, weights_of
from tests.device.drive import assert_same_bits, logits_of, prefill, room, rows_of, run, some_tokens

HOT = Sampling(3.0, seed=7)
FILTERED = Sampling(3.0, top_k=50, seed=7)


def test_the_longest_burst_runs_to_its_bound(open_device, qwen3):
    assert len(run(open_device(qwen3), [Row(0, 0, 5, HOT)], MAX_BURST)) == MAX_BURST


def test_spans_that_fit_a_chunk_share_one_step_of_prefill(open_device, qwen3):
    device, tokens = open_device(qwen3, room(3)), some_tokens(10)
    expected = logits_of(device, tokens)[[3, 9]]
    assert list(iter(device.prefill([Span(1, 0, tokens[:3]), Span(2, 0, tokens[:9])]).read, None)) == [[]]
    assert_same_bits(device.score([Row(1, 3, tokens[3]), Row(2, 9, tokens[9])]), expected)
    with pytest.raises(ValueError, match="cannot have 20 rows"):
        device.prefill([Span(1, 0, tokens), Span(2, 0, tokens)])
    with pytest.raises(ValueError, match="no row that samples"):
        device.decode(rows_of(tokens))


@pytest.mark.parametrize("form", ["default", "barriers"])
@pytest.mark.parametrize("sampling", [HOT, FILTERED], ids=["unfiltered", "filtered"])
def test_an_end_token_ends_the_burst_for_rows_that_stop_there(open_device, qwen3, form, sampling):
    rows = [Row(0, 0, 5, Sampling(stops_at_end=False)), Row(1, 0, 6, sampling)]
    whole = run(open_device(qwen3, room(2), form), rows, 5)
    end = whole[2][1]
    assert end not in (whole[0][1], whole[1][1])

    device = open_device(qwen3, room(2), form, end_tokens=[*range(2000, 1999 + MAX_END_TOKENS), end])
    assert run(device, rows, MAX_BURST) == whole[:3]
    assert run(device, [rows[0], Row(1, 0, 6, replace(sampling, stops_at_end=False))], 5) == whole


def test_a_rows_own_stop_token_ends_the_burst(open_device, qwen3):
    device, other = open_device(qwen3, room(2)), Row(0, 0, 5, Sampling())
    whole = run(device, [other, Row(1, 0, 6, HOT)], 4)
    stops = (whole[0][0], *range(2000, 1998 + MAX_STOP_TOKENS), whole[2][1])
    assert not set(stops) & {whole[0][1], whole[1][1]}
    assert (
        run(device, [other, Row(1, 0, 6, replace(HOT, stop_tokens=stops, stops_at_end=False))], 9)
        == whole[:3]
    )


def test_stop_ends_the_burst_within_a_step_and_spares_the_next(open_device, qwen3):
    """A GPU can finish a burst before the host gets to ask, so here the request is there first."""
    device, rows = open_device(qwen3), [Row(0, 0, 5, FILTERED)]
    whole = run(device, rows, 4)
    device._mailbox.request_stop(device._launch_id + 1)
    assert run(device, rows, MAX_BURST) == whole[:1]
    assert run(device, rows, 4) == whole


@pytest.mark.more_builds
def test_a_burst_through_a_prompt_leaves_the_kv_of_single_steps_and_stops_within_a_step(open_device):
    """In this model a block's weights end within a chunk."""
    device, tokens = open_device(weights_of("qwen2"), room(2)), some_tokens(70)
    expected = logits_of(device, tokens)[69:]
    prefill(device, tokens[:5], slot=1)
    device._mailbox.request_stop(device._launch_id + 1)
    assert list(iter(device.prefill([Span(1, 5, tokens[5:69])]).read, None)) == [[]]
    assert list(iter(device.prefill([Span(1, 21, tokens[21:69])]).read, None)) == [[]] * 3
    assert_same_bits(logits_of(device, tokens[69:], slot=1, start=69), expected)
    for position, wrong in (0, tokens[:17]), (80, tokens[:32]), (0, [10**6] * 16), (0, []):
        with pytest.raises(ValueError):
            device.prefill([Span(1, position, wrong)])


def test_a_burst_may_be_stopped_closed_or_abandoned(open_device, qwen3):
    device, rows = open_device(qwen3), [Row(0, 0, 5, HOT)]
    whole = run(device, rows, 3)

    burst = device.decode(rows, MAX_BURST)
    first = burst.read()
    burst.stop()
    steps = [first, *iter(burst.read, None)]
    assert steps[:3] == whole[: len(steps)]

    burst = device.decode(rows, MAX_BURST)
    burst.close()
    assert burst.read() is None

    abandoned = device.decode(rows, MAX_BURST)
    current = device.decode(rows, 3)
    abandoned.stop()
    assert list(iter(current.read, None)) == whole

    burst = device.decode(rows, MAX_BURST)
    device.close()
    burst.stop()
    with pytest.raises(MonokernelError, match="closed"):
        device.decode(rows)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), HOT, FILTERED, replace(FILTERED, logit_bias=((3, 1.0),), logprobs=4)],
    ids=["greedy", "unfiltered", "filtered", "biased"],
)
def test_a_non_finite_row_ends_the_burst_and_spoils_no_other(open_device, qwen3, sampling):
    device, healthy = open_device(poisoned(qwen3, 0), room(2)), Row(1, 0, 5, sampling)
    expected = run(device, [healthy], 2)
    assert run(device, [Row(0, 0, 0, sampling), healthy], 4) == [[NON_FINITE, *expected[0]]]
    assert run(device, [healthy], 2) == expected
    assert_same_bits(device.score([Row(0, 0, 0), healthy])[1:], device.score([healthy]))


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_one_non_finite_logit_is_enough(open_device, qwen3, scale):
    data = qwen3.head.data.copy()
    data[1000].view(np.float16)[-1] = scale
    device = open_device(replace(qwen3, head=replace(qwen3.head, data=data)), room(2))
    assert run(device, [Row(0, 0, 5, Sampling()), Row(1, 0, 5, FILTERED)], 3) == [[NON_FINITE] * 2]


@pytest.mark.parametrize(
    ("rows", "steps"),
    [
        (rows_of([1] * 17, sampling=HOT), 1),
        ([Row(1, 0, 1, HOT)], 1),
        ([Row(0, -1, 1, HOT)], 1),
        ([Row(0, 96, 1, HOT)], 1),
        ([Row(0, 0, 1001, HOT)], 1),
        ([Row(0, 0, -1, HOT)], 1),
        ([Row(0, 0, 1001), Row(0, 1, 1, HOT)], 1),
        ([Row(0, 94, 1, HOT)], 3),
        ([Row(0, 0, 1, HOT)], 0),
        ([Row(0, 0, 1, HOT)], MAX_BURST + 1),
        ([Row(0, 30, 5), Row(0, 5, 5, HOT)], 1),
        ([Row(0, 0, 5, HOT), Row(0, 1, 5)], 1),
    ],
)
def test_a_launch_that_would_index_out_of_bounds_is_refused(open_device, qwen3, rows, steps):
    with pytest.raises(ValueError, match=r"outside the vocabulary or the mapped pages|A launch cannot have"):
        open_device(qwen3).decode(rows, steps)


LOST_ARRIVAL = """
import numpy as np
from monokernel.errors import MonokernelError
from monokernel.runtime.backends.cuda import device as cuda
from tests.device.builds import weights_of
from tests.device.drive import map_all, room, rows_of, run

cuda.POLL_LIMIT = 100
device = map_all(cuda.CudaDevice(weights_of("qwen3"), room()))
barrier = device._addresses["workspace"] + device._workspace.offset("barrier")
device.gpu.write(barrier, np.array([-1], np.int32))
try:
    run(device, rows_of([5]))
except MonokernelError as error:
    print(error)
device.close()
"""


def test_a_barrier_that_never_completes_gives_up_and_says_so(pytestconfig, tmp_path):
    """A trap ruins the context, so this has a process of its own, and the emulator a log of its own."""
    environment = os.environ | {"CUDA_EMULATOR_LOG": str(tmp_path)}
    command = [sys.executable, "-c", LOST_ARRIVAL]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "gave up waiting" in done.stdout and "monokernel doctor" in done.stdout
