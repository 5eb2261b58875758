"""The timed steps are the ones that the results name. A clock that counts steps stands in for time."""

import pytest

from monokernel.bench import decode, users
from monokernel.bench.settings import Settings
from monokernel.loader.model import load_model
from monokernel.runtime.device import Sampling
from monokernel.runtime.reference import ReferenceDevice


@pytest.fixture
def steps(monkeypatch):
    """Every step that the cpu device delivers, as (rows, steps in its launch, steps into that launch)."""
    log, launch = [], ReferenceDevice.launch

    class Logged:
        def __init__(self, device, rows, steps=1):
            self.burst, self.rows, self.steps, self.index = launch(device, rows, steps), rows, steps, 0
            self.stop, self.close = self.burst.stop, self.burst.close

        def read(self):
            if (tokens := self.burst.read()) is not None:
                log.append((self.rows, self.steps, self.index))
                self.index += 1
            return tokens

    monkeypatch.setattr(ReferenceDevice, "launch", lambda *arguments: Logged(*arguments))
    monkeypatch.setattr(users, "perf_counter", lambda: len(log))
    return log


def test_each_cell_times_its_own_positions_with_every_user_decoding(on_cpu, steps, monkeypatch):
    windows, time = [], users.Users.time

    def logged(self, count):
        first, seconds = len(steps), time(self, count)
        windows.append(steps[first:])
        return seconds

    monkeypatch.setattr(users.Users, "time", logged)
    rows = on_cpu("decode", "--batches", "3,1", "--contexts", "20,100,110", "--steps", 3)["rows"]

    assert len(rows) == len(windows) == 3 * 3 + 3 * 2
    for row, window in zip(rows, windows, strict=True):
        first, last = row["positions"]
        positions = [[r.position + index for r in launched] for launched, _, index in window]
        assert positions == [[position] * row["batch"] for position in range(first, last + 1)]
        assert {length for _, length, _ in window} == {64 if row["launch"] == "burst" else 1}
        for seed, launched in enumerate(window[0][0]):
            if row["sampling"] == "greedy":
                assert launched.sampling.temperature == 0
            else:
                assert launched.sampling == Sampling(0.7, 20, 0.8, 0, seed, stops_at_end=False)
        assert row["median_us"] == row["mean_us"] == row["p99_us"] == 1e6


def test_the_default_windows_are_those_that_the_docs_give():
    for cell in decode.cells(Settings()):
        late = cell.burst == 1 and cell.batch > 1 and cell.context > 256
        assert (cell.first, cell.steps) == (cell.context + 192 * late, 256 if cell.context == 256 else 128)


def test_several_users_grow_through_the_contexts_without_starting_again(on_cpu, steps):
    on_cpu("decode", "--batches", 2, "--contexts", "4,80,220", "--steps", 2)
    starts = [rows for rows, _, index in steps if len(rows) == 2 and rows[0].position + index == 0]
    assert len(starts) == 2  # Once for each way of launching at the first context.


def test_a_step_of_qwen3_moves_its_weights_and_112_kib_for_each_cached_token():
    weights = load_model("synthetic:qwen3-1.7b").outline
    layer, head = 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144) * 18 // 32, 151_936 * 2048 * 210 // 256
    assert decode.step_bytes(weights, 10, 300) == 28 * layer + head + 10 * 300 * 112 * 1024


def test_prefill_times_the_whole_prompt_and_nothing_after_the_first_token(on_cpu, steps):
    rows = on_cpu("prefill", "--prompts", "16,40", "--repeats", 2)["rows"]
    assert [(row["prompt"], row["runs_ms"]) for row in rows] == [(16, [1000, 1000]), (40, [3000, 3000])]
