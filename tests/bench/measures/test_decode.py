"""The timed steps are the ones that the results name. A clock that counts steps stands in for time."""

from dataclasses import astuple, replace

import pytest

from monokernel import MonokernelError
from monokernel.bench.measures import decode, features, users
from monokernel.bench.report.tables import render
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.loader.model import load_model
from monokernel.loader.synthetic.shapes import SHAPES


@pytest.fixture
def windows(steps, monkeypatch):
    """The steps that each call of `time_steps` timed."""
    found, time_steps = [], users.time_steps
    stamps = []
    monkeypatch.setattr(users, "perf_counter", lambda: stamps.append(len(steps)) or len(steps))

    def logged(*arguments):
        stamps.clear()
        result = time_steps(*arguments)
        found.append(steps[stamps[0] : stamps[-1]])
        return result

    for module in (decode, features):
        monkeypatch.setattr(module, "time_steps", logged)
    return found


def test_each_cell_times_its_own_positions_with_every_user_decoding(on_cpu, windows, monkeypatch):
    monkeypatch.setattr(features, "measure", lambda subject: [])
    result = on_cpu("decode", "--batches", "2,1", "--users", 3, "--contexts", "20,100", "--steps", 2)
    rows, (_, *timed, _, with_q8) = result["rows"], windows  # Each engine warms up first.

    assert len(rows) == 2 * 2 * 2 + 2 + 2
    for row, window in zip(rows, [*timed, with_q8], strict=True):
        assert row["positions"] == {20: [20, 23], 100: [100, 103 if row["shared"] else 101]}[row["context"]]
        first, last = row["positions"]
        assert [step.positions for step in window] == [[at] * row["batch"] for at in range(first, last + 1)]
        assert {step.burst for step in window} == {64 if row["launch"] == "burst" else 1}
        # 75 shared tokens fill two pages.
        assert window[0].common_pages == (2 if row["shared"] else 0)
        assert window[0].kv_type == row["kv_type"]
        for seed, launched in enumerate(window[0].rows):
            if row["sampling"] == "greedy":
                assert launched.sampling.temperature == 0
            else:
                assert astuple(launched.sampling)[:6] == (0.7, 20, 0.8, 0, seed, False)
        assert row["median_us"] == row["mean_us"] == row["p99_us"] == 1e6
    assert [(r["batch"], r["shared"], r["kv_type"]) for r in rows if r["shared"]] == [
        (3, 75, "f16"),
        (3, 75, "q8"),
    ]
    assert "| 75     | q8" in render("decode", {"decode": result})


def test_the_targets_cells_come_first_and_the_grid_is_whole():
    cells = decode.cells(Settings())
    assert [(c.batch, c.context, c.shared) for c in cells[:3]] == [
        (1, 256, 0),
        (10, 256, 0),
        (10, 4096, 3072),
    ]
    assert sorted((c.batch, c.context, c.burst) for c in cells if not (c.shared or c.greedy)) == [
        (batch, context, burst)
        for batch in (1, 2, 4, 8, 10, 16)
        for context in (256, 1024, 2048, 3072, 4096)
        for burst in (1, 64)
    ]


def test_32k_and_the_8b_go_with_the_default_grid_and_the_8b_with_the_default_model():
    assert Settings().cases_apart == (32_768, "synthetic:qwen3-8b")
    assert Settings("model.gguf").cases_apart == Settings(device="cpu").cases_apart == (32_768, None)
    assert Settings(contexts=(256,)).cases_apart == Settings(batches=(10,)).cases_apart == (None, None)


def rows_apart(monkeypatch, **changes):
    monkeypatch.setattr(features, "measure", lambda subject: [])
    settings = Settings("synthetic:short", "cpu", batches=(1,), contexts=(8,), steps=2, users=1)
    monkeypatch.setitem(SHAPES, "short", replace(SHAPES["tiny"], context_length=128))
    return [row for row in decode.measure(Subject(replace(settings, **changes))) if "apart" in row]


@pytest.mark.parametrize(("asked", "timed"), [(40, 40), (32_768, 128 - 4 - 1 - 64)])
def test_the_long_context_leaves_its_steps_room_in_the_models_own(windows, monkeypatch, asked, timed):
    long, large = rows_apart(monkeypatch, long_context=asked, large_model="synthetic:tiny:Q8_0")
    assert (long["apart"], long["context"]) == ("synthetic:short", timed)
    assert [[at] for at in range(timed, timed + 4)] in [[s.positions for s in window] for window in windows]
    assert (large["apart"], large["context"], large["batch"]) == ("synthetic:tiny:Q8_0", 8, 1)
    assert large["step_bytes"] > 1.5 * long["step_bytes"]


def test_a_long_context_that_the_model_lacks_is_left_out_with_a_note(monkeypatch, capsys):
    (row,) = rows_apart(monkeypatch, long_context=32_768, contexts=(60,))
    assert row["left_out"] == "the model's context is 128 tokens"
    assert "Left out one user at 32,768" in capsys.readouterr().err


@pytest.mark.parametrize(("gib", "expected"), [(3, "False False"), (5, "True False"), (8, "True True")])
def test_the_card_must_hold_each_case_apart(emulated, gib, expected):
    """The 1.7B takes 1.2 GiB, and 3.5 for the KV of 32K. The 8B takes 4.4, and 0.5 while it loads."""
    code = (
        "from monokernel.bench.subject import Settings, Subject; small = Subject(Settings());"
        "print(small.holds(32_768), small.beside('synthetic:qwen3-8b').holds(256))"
    )
    done = emulated("-c", code, emulator=("--memory", str(gib << 30)))
    assert done.stdout.strip() == expected, done.stderr


def test_the_grid_prefills_each_users_prompt_once(on_cpu, steps, monkeypatch):
    monkeypatch.setattr(features, "measure", lambda subject: [])
    on_cpu("decode", "--batches", "1,2", "--users", 1, "--contexts", "8,40,120", "--steps", 1)
    prefilled = [row for s in steps for row in s.rows if row.position == 20 and s.kv_type == "f16"]
    assert len(prefilled) == 3  # Two users, and the shared prefix.


def test_a_feature_is_timed_beside_the_same_steps_without_it(windows):
    settings = Settings("synthetic:tiny", "cpu", contexts=(8,), steps=4, users=2, repeats=1)
    rows = list(features.measure(Subject(settings)))
    names = [(row["feature"], row["batch"]) for row in rows]
    assert names == [
        ("lookup", 1),
        ("drafts", 1),
        *((f, n) for f in ("penalties", "logprobs") for n in (1, 2)),
    ]
    assert rows[0]["drafts_per_step"] == 0 and rows[1]["drafts_per_step"] == 7

    def used(window):
        how = window[0].rows[0].sampling
        return how.lookup, how.repeat_penalty, how.logprobs

    assert [used(window) for window in windows[::2]] == [(False, 1, None)] * 5
    assert [used(w) for w in windows[1::2]] == [
        (True, 1, None),
        *[(False, 1.1, None)] * 2,
        *[(False, 1, 5)] * 2,
    ]
    for without, with_it in zip(windows[::2], windows[1::2], strict=True):
        assert [step.positions for step in without] == [step.positions for step in with_it]


def test_a_step_of_qwen3_moves_its_weights_and_112_kib_for_each_cached_token():
    weights = load_model("synthetic:qwen3-1.7b").outline
    layer, head = 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144) * 18 // 32, 151_936 * 2048 * 210 // 256
    assert decode.step_bytes(weights, 3000, "f16") == 28 * layer + head + 3000 * 112 * 1024
    assert decode.step_bytes(weights, 3000, "q8") == 28 * layer + head + 3000 * 59.5 * 1024


def test_prefill_times_just_the_new_tokens_up_to_the_first_token(on_cpu, steps, monkeypatch):
    monkeypatch.setattr(users, "perf_counter", lambda: len(steps))
    rows = on_cpu("prefill", "--prompts", "16,40", "--deltas", "5,20", "--repeats", 2)["rows"]
    found = [(row["prompt"], row["cached"], row["runs_ms"]) for row in rows]
    assert found == [(16, 0, [1000] * 2), (40, 0, [3000] * 2), (5, 40, [1000] * 2), (20, 40, [2000] * 2)]


def test_prefill_sets_wide_beside_steps_where_the_device_has_both(on_cpu, steps, monkeypatch):
    """The clock counts steps. Wide, only the last token takes one."""
    monkeypatch.setattr(users, "perf_counter", lambda: len(steps))
    result = on_cpu("prefill", "--prefill", "wide", "--prompts", 40, "--deltas", 20, "--repeats", 1)
    found = [(row["median_ms"], row["wide_ms"], row["steps_ms"]) for row in result["rows"]]
    assert found == [(1000, 1000, 3000), (1000, 1000, 2000)]
    text = render("prefill", {"prefill": result})
    assert "`--prefill wide`" in text and "All in steps, ms" in text and "3,000.0" in text


def test_a_prompt_that_should_be_cold_and_is_not_is_an_error():
    with Subject(Settings("synthetic:tiny", "cpu")).engine(2, 64) as engine:
        users.time_first_token(engine, prompt := list(range(20)))
        with pytest.raises(MonokernelError, match="reused 19 tokens of a prompt that should have 0"):
            users.time_first_token(engine, prompt)


def test_a_step_of_gpt_oss_moves_four_experts_and_half_of_its_layers_windows():
    weights = load_model("synthetic:gpt-oss-20b").outline
    attention, experts = 2880 * (2 * 4096 + 2 * 512) * 34 // 32, 4 * 3 * 2880 * 2880 * 17 // 32
    in_weights = 24 * (attention + 32 * 2880 * 4 + experts) + 201_088 * 2880 * 34 // 32
    positions = 12 * (3000 + 2 * 1000) + 12 * 2 * 128
    assert decode.step_bytes(weights, 4000, "f16", rows=2, shared=3000) == in_weights + 2048 * positions
