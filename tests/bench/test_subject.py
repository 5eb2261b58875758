from types import SimpleNamespace

import pytest

from monokernel.bench import subject
from monokernel.bench.settings import Settings
from monokernel.jit import builds
from monokernel.jit.compiler import Binary
from monokernel.jit.tuning import default_tuning


@pytest.mark.parametrize(
    ("arch", "changes", "early"),
    [(80, None, False), (80, {}, False), (80, {"depth": 2}, True), (90, None, True)],
)
def test_a_default_that_would_spill_gives_way_as_in_an_engine(own_store, monkeypatch, arch, changes, early):
    def compiled(plan, rows=8):
        return Binary(b"", 168, 0, spill_bytes=16 * plan.tuning.decode_early)

    card = SimpleNamespace(name="Emulated card", arch=arch, sms=4, shared_bytes=163 << 10)
    monkeypatch.setattr(subject, "Gpu", lambda: card)
    for module in (subject, builds):
        monkeypatch.setattr(module, "compile_plan", compiled)
    assert subject.Subject(Settings("synthetic:tiny", tuning=changes)).tuning.decode_early == early


@pytest.mark.parametrize(
    ("changes", "retreats", "fixed"),
    [
        (None, False, [False]),
        ({}, False, [False]),
        ({"depth": 2}, False, [True]),
        (None, True, [False, True]),
    ],
)
def test_prompts_are_timed_on_an_engine_as_a_user_opens_it_unless_that_runs_another_tuning(
    own_store, monkeypatch, changes, retreats, fixed
):
    opened, default = [], default_tuning(90)

    def engine(model, _tuning=None, **options):
        opened.append(_tuning is not None)
        plan = SimpleNamespace(tuning=_tuning or (default.plain if retreats else default))
        return SimpleNamespace(_device=SimpleNamespace(plan=plan), close=lambda: None)

    monkeypatch.setattr(subject, "Gpu", lambda: SimpleNamespace(name="Emulated card", arch=90, sms=4))
    monkeypatch.setattr(subject, "Engine", engine)
    own = subject.Subject(Settings("synthetic:tiny", tuning=changes))
    assert (own.engine(1, 64, checked=True)._device.plan.tuning, opened) == (own.tuning, fixed)
