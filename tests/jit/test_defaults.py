"""Each architecture's default tuning, its plain forms, and what gives way when it spills."""

import json
from dataclasses import replace

import numpy as np
import pytest

from monokernel.jit import builds
from monokernel.jit.compiler import ARCHITECTURES, Binary
from monokernel.jit.plan import make_plan
from monokernel.jit.tape import lay_out
from monokernel.jit.tuning import Tuning, default_tuning
from tests.csrc.emulate import emulate, exercise
from tests.device.builds import CUTS, FORMS, tuning_of, weights_of


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_a100_the_h100_and_the_5090_get_the_fast_forms_and_the_others_the_plain(arch):
    t, fast = default_tuning(arch), arch in (80, 90, 120)
    assert (t.tagged, t.decode_early, t.merge_late, t.chunk_bytes) == (
        fast,
        fast,
        fast,
        6144 if fast else 4096,
    )
    assert (t == t.plain) == (not fast) and t.summation_order == Tuning().summation_order


@pytest.mark.parametrize("form", [*FORMS, *CUTS])
def test_the_plain_forms_sum_in_the_same_order_and_run_on_the_same_upload(form):
    tuning = tuning_of(form, 90)
    plain = tuning.plain
    assert not (plain.tagged or plain.decode_early or plain.merge_late or plain.lend_registers)
    assert (plain.copies, plain.kv_prefetch, plain.weights_ahead) == (1, 0, 0)
    assert plain.summation_order == tuning.summation_order
    ours, theirs = (lay_out(make_plan(weights_of("qwen2"), 90, tuning=t)) for t in (plain, tuning))
    assert ours.total_bytes <= theirs.total_bytes
    assert all(map(np.array_equal, [ours.starts, *ours.places], [theirs.starts, *theirs.places]))


@pytest.mark.parametrize(
    ("arch", "spill", "modest_spill", "gives_way"),
    [(80, 8, 0, True), (120, 8, 4, True), (80, 0, 0, False), (80, 8, 8, False), (90, 8, 0, False)],
)
def test_an_untimed_default_gives_up_two_forms_if_it_then_spills_less(
    monkeypatch, arch, spill, modest_spill, gives_way
):
    monkeypatch.setattr(builds, "compile_plan", lambda *_: Binary(b"", 168, 0, modest_spill))
    plan = make_plan(weights_of("qwen3"), arch)
    modest = builds.unspilled(plan, Binary(b"", 168, 0, spill))
    expected = replace(plan.tuning, decode_early=False, merge_late=False)
    assert (modest and modest.tuning) == (expected if gives_way else None)


#: Opens a model of the tests, with an empty folder of verdicts.
FIRST_USE = """
import sys
from contextlib import closing
from pathlib import Path
from monokernel.jit.tuning import default_tuning
from monokernel.runtime.backends.cuda import verdicts
from monokernel.runtime.backends.cuda.device import CudaDevice
from monokernel.runtime.backends.interface import Capacity
from tests.device.builds import weights_of

folder, model, kv_type = sys.argv[1:]
verdicts.folder = lambda: Path(folder)
with closing(CudaDevice(weights_of(model), Capacity(1, 32, 1, kv_type), checked=True)) as device:
    assert device.plan.tuning == default_tuning(device.plan.arch)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "model", "kv_type"), [(75, "qwen2", "q8"), (80, "qwen2", "f16"), (120, "qwen3", "q8")]
)
def test_a_default_passes_its_first_use_with_no_race(arch, model, kv_type, tmp_path):
    emulate(f"--races --arch sm_{arch}", "-c", FIRST_USE, tmp_path, model, kv_type).assert_clean()
    assert [json.loads(path.read_text())["failure"] for path in tmp_path.glob("*/*.json")] == [None]


@pytest.mark.slow
def test_the_5090s_default_takes_every_path_with_no_race():
    """The A100's is among the cards of test_races.py."""
    exercise("--races --arch sm_120 --seed 1").assert_clean()
