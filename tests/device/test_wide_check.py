"""The first-use check of wide prefill: its verdicts, its timings, and what a planted fault brings."""

from unittest.mock import Mock

import numpy as np
import pytest

from monokernel import Engine, MonokernelError
from monokernel.runtime.backends.cuda import first_use, verdicts, wide_check, wide_trials
from monokernel.runtime.backends.cuda.executor import Executor
from monokernel.runtime.backends.cuda.wide_check import WideCheck
from monokernel.runtime.backends.cuda.wide_trials import Seconds
from tests.models import tiny_gguf

CHOOSE = WideCheck.choose
IN_STEPS = "Prompts go in steps"


@pytest.fixture(autouse=True)
def checks(tmp_path, monkeypatch):
    """An empty folder of verdicts. The steps' own check has its tests, and is left out."""
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "checks")
    monkeypatch.setattr(first_use, "choose_build", lambda wanted, *_: wanted)
    monkeypatch.setattr(WideCheck, "choose", CHOOSE)


@pytest.fixture
def hopper(gpu):
    if gpu.arch != 90:
        pytest.skip("wgmma needs sm_90")


def opened(model, **options):
    """The form that an engine runs, if any, and its costs."""
    with Engine(model, device="cuda", max_context=64, **options) as engine:
        device = engine._device
        return device.wide and ("wgmma" if device.wide.wgmma else "mma"), device.capacity.wide


def timed(monkeypatch, wgmma):
    """A tile takes 0.7 ms a layer with `mma`, and this share of that with `wgmma`."""

    def time_both(device):
        share = wgmma if device.wide.wgmma else 1
        return Seconds(5e-4, 6e-4, 7e-4 * share, 1e-6 * share)

    monkeypatch.setattr(wide_trials, "time_both", counted := Mock(wraps=time_both))
    return counted


def plant(monkeypatch, when):
    """In the check, one logit is an ulp off after a pass for which `when(kernel)` holds."""

    class Faulty(Executor):
        def score_wide(self, first, count):
            logits = super().score_wide(first, count)
            logits.view("u4")[-1, -1] ^= bool(when(self.wide))
            return logits

    monkeypatch.setattr(wide_check, "Executor", Faulty)


def test_the_card_s_timings_set_the_length_and_are_taken_once(tiny_model, gpu, monkeypatch, capsys):
    timings = timed(monkeypatch, wgmma=0.99)
    form, costs = opened(tiny_model)
    assert (form, costs.least, costs.step_seconds) == ("mma", 48, 5e-4)  # 1.4 ms is under three steps.
    assert opened(tiny_model, prefill="wide") == (form, costs)
    assert timings.call_count == 1 + (gpu.arch == 90) and IN_STEPS not in capsys.readouterr().err


def test_wgmma_runs_where_it_has_the_same_bits_and_a_gain(tiny_model, hopper, monkeypatch):
    timed(monkeypatch, wgmma=0.8)
    assert opened(tiny_model)[0] == "wgmma"


def test_wgmma_with_other_bits_is_passed_over_quietly(tiny_model, hopper, monkeypatch, capsys):
    timed(monkeypatch, wgmma=0.5)
    plant(monkeypatch, lambda kernel: kernel.wgmma)
    assert opened(tiny_model)[0] == "mma" and IN_STEPS not in capsys.readouterr().err


@pytest.mark.parametrize("name", wide_trials.CUTS)
def test_other_bits_send_prompts_in_steps_and_refuse_a_forced_pass(tiny_model, monkeypatch, capsys, name):
    with monkeypatch.context() as patch:
        plant(patch, lambda kernel: kernel.forced == wide_trials.CUTS[name])
        assert opened(tiny_model) == (None, None)
    assert opened(tiny_model) == (None, None)
    assert capsys.readouterr().err.count(IN_STEPS) == 1
    with pytest.raises(MonokernelError, match=f"failed its check.*{name} differ.*Delete.*--prefill auto"):
        opened(tiny_model, prefill="wide")


@pytest.mark.slow
def test_a_model_that_gives_nan_earns_no_verdict_and_no_wgmma(tmp_path, monkeypatch):
    timed(monkeypatch, wgmma=0.5)
    path = tiny_gguf(tmp_path / "m.gguf", tied=False, tensors={"output_norm.weight": np.full(256, 3e38)})
    assert opened(path)[0] == "mma" and not (tmp_path / "checks").exists()
