import json
from dataclasses import dataclass, fields

import pytest

from monokernel.bench.measures.tune import Trial, search, single_changes
from monokernel.bench.settings import parse_tuning
from monokernel.jit import tuned
from monokernel.jit.tuned import load_tuned, store_tuned
from monokernel.jit.tuning import Tuning
from monokernel.loader.model import load_model

WINNER = Tuning(tagged=True, depth=2)


@pytest.fixture
def weights(own_store):
    return load_model("synthetic:tiny").outline


def searched(cost, only=()):
    """Every trial, when a step takes `cost(tuning)`, or the tuning is rejected if that is None."""

    def trial(tuning):
        return Trial(tuning, {}, "wrong") if cost(tuning) is None else Trial(tuning, {"1x1": cost(tuning)})

    return list(search(trial(Tuning()), lambda tunings: map(trial, tunings), only))


def test_gains_are_combined_and_a_rejected_choice_never_wins():
    def cost(t):
        # Late merging pays off only beside tags.
        return (
            None
            if t.depth == 3
            else 100 - 10 * t.tagged - 5 * (t.depth == 2) - 20 * (t.tagged and t.merge_late)
        )

    trials = searched(cost)
    kept = [trial for trial, kept in trials if kept]
    assert kept[-1].tuning == Tuning(tagged=True, depth=2, merge_late=True)
    assert [trial.step_us["1x1"] for trial in kept] == [100, 90, 85, 65]
    assert len({trial.tuning for trial, _ in trials}) == len(trials)
    assert any(trial.rejected for trial, _ in trials)
    assert not any(trial.tuning.trace or trial.tuning.turing_mma for trial, _ in trials)


def test_the_warps_and_the_split_are_searched():
    trials = searched(lambda t: 100 - 5 * (t.warps == 12) - 3 * (t.split == 64))
    assert [trial.tuning for trial, kept in trials if kept][-1] == Tuning(warps=12, split=64)


def test_a_search_can_be_held_to_some_knobs():
    trials = searched(lambda t: 100 - 5 * (t.split == 64) - 20 * t.tagged, only=["split"])
    assert [trial.tuning for trial, _ in trials] == [Tuning(), Tuning(split=64), Tuning(split=256)]


def test_noise_is_not_kept():
    trials = searched(lambda t: 100 if t == Tuning() else 99.9)
    assert [kept for _, kept in trials] == [True] + [False] * (len(trials) - 1)
    assert len(trials) > 8


def test_every_choice_that_bears_on_speed_is_tried():
    """But for `wgmma`, which the first-use check times."""
    varied = {knob for knob, _ in single_changes(Tuning()).values()}
    assert varied == {knob.name for knob in fields(Tuning)} - {"trace", "turing_mma", "wgmma"}


def test_a_retired_knob_is_accepted_with_a_notice_and_changes_nothing(capsys):
    changes = parse_tuning("bulk_feed=1,chunk_bytes=12288,scout_rows=17,kv_ahead=0,depth=2")
    assert Tuning(**changes) == Tuning(chunk_bytes=8192, depth=2)
    told = capsys.readouterr().err
    assert all(f"{knob} has no effect" in told for knob in ("bulk_feed", "scout_rows", "kv_ahead"))
    assert [trial.tuning for trial, _ in searched(lambda _: 100, only=["kv_ahead"])] == [Tuning()]


def test_a_winner_is_for_one_card_and_one_set_of_shapes_and_types(weights):
    assert load_tuned(weights, "A card", 10) is None
    store_tuned(weights, "A card", 10, WINNER)
    assert load_tuned(load_model("synthetic:tiny").weights, "A card", 10) == WINNER
    assert load_tuned(weights, "Another card", 10) is load_tuned(weights, "A card", 5) is None
    assert load_tuned(load_model("synthetic:tiny:Q8_0").outline, "A card", 10) is None


@pytest.mark.parametrize("name", ["_VERSION", "sources", "nvrtc_version", "Tuning"])
def test_a_winner_is_ignored_once_anything_that_it_was_measured_on_changes(weights, monkeypatch, name):
    @dataclass(frozen=True)
    class Wider(Tuning):
        new_knob: int = 0

    store_tuned(weights, "A card", 10, WINNER)
    changed = {"_VERSION": 0, "sources": dict, "nvrtc_version": lambda: (99, 0), "Tuning": Wider}
    monkeypatch.setattr(tuned, name, changed[name])
    assert load_tuned(weights, "A card", 10) is None


@pytest.mark.parametrize("damage", ["", "[]", "\xff{", {"depth": 99}, {"depth": "2"}, {"unknown": 1}])
def test_a_damaged_winner_is_ignored(weights, damage):
    path = store_tuned(weights, "A card", 10, WINNER)
    record = json.loads(path.read_text())
    text = damage if isinstance(damage, str) else json.dumps(record | {"tuning": record["tuning"] | damage})
    path.write_bytes(text.encode("latin-1"))
    assert load_tuned(weights, "A card", 10) is None


#: Tunes with one candidate, which a clock that favours it makes the winner, then opens an engine.
TUNE_THEN_OPEN = """
from monokernel import Engine
from monokernel.bench.measures import tune
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.cli.main import main

tune._VALUES = {{"depth": [2]}}
tune.step_seconds = lambda device, *case: device.plan.tuning.depth
{fault}
main("bench tune -m synthetic:tiny --contexts 4 --users 2 --json".split(), standalone_mode=False)
with Engine("synthetic:tiny", device="cuda") as engine:
    print(engine._device.plan.tuning.depth)
for fixed in (None, {{}}, {{"depth": 3}}):
    print(Subject(Settings("synthetic:tiny", tuning=fixed)).tuning.depth)
"""
WRONG_LOGITS = """
right = tune._logits
tune._logits = lambda d, n: right(d, n) * ({factor} if d.name != "cpu" and d.plan.tuning.depth == 2 else 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "fault"),
    [(1, ""), (1.05, "differ from the reference's by 5.0e-02"), (1.000001, "bits differ")],
)
def test_an_engine_uses_the_winner_unless_it_failed_a_check(weights, emulated, factor, fault):
    done = emulated("-c", TUNE_THEN_OPEN.format(fault=WRONG_LOGITS.format(factor=factor)))
    assert done.returncode == 0, done.stderr
    result, depth, *in_benchmarks = map(json.loads, done.stdout.splitlines())
    _, candidate = result["tune"]["rows"]
    assert (candidate["change"], candidate["checked_by"]) == ("depth=2", "reference")
    assert fault in candidate["rejected"] if fault else "rejected" not in candidate
    assert depth == (4 if fault else 2)
    assert in_benchmarks == [depth, 4, 3]  # A fixed tuning ignores the winner.
