"""The doctor passes a sound card, and names what is wrong when a fault is planted."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

from monokernel.cli.main import main
from monokernel.jit import compiler
from monokernel.jit.formats import UNIT_BYTES
from monokernel.jit.plan import make_plan
from monokernel.runtime.backends.cuda import device as cuda
from monokernel.runtime.doctor import findings as doctor
from monokernel.runtime.doctor import model as doctor_model
from monokernel.runtime.doctor.kernels import Kernels
from monokernel.runtime.doctor.primitives import PRIMITIVES, check_primitive
from tests.device.builds import edited, with_rope, with_rows


@pytest.fixture
def run_doctor(monkeypatch):
    monkeypatch.setattr(doctor, "examine", partial(doctor.examine, stress_seconds=0.05))
    return lambda *arguments: CliRunner().invoke(main, ["doctor", *arguments])


@pytest.mark.more_builds
def test_a_sound_card_passes_every_check(run_doctor, gpu):
    result = run_doctor("--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["passed"], result.stdout
    findings = {finding["name"]: finding for finding in report["findings"]}
    assert findings["GPU"]["detail"] == f"{gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs"
    for name in "f16 subnormals", "tensor cores", "128-bit words", "logits", "repeatability", "grid barrier":
        assert findings[name]["passed"] is True
    assert findings["wide prefill"]["passed"] is True and ("wgmma" in findings) == (gpu.arch == 90)


def test_its_model_has_every_type():
    weights = doctor_model.tiny_weights()
    assert {matrix.type for matrix in [weights.embedding, *weights.matrices]} == set(UNIT_BYTES)


def test_a_missing_card_and_a_device_that_is_no_gpu_are_named(run_doctor):
    result = run_doctor("--device", "cuda:99")
    assert result.exit_code == 1 and "FAIL GPU" in result.stdout and "There is no GPU 99" in result.stdout
    result = run_doctor("--device", "cpu")
    assert result.exit_code == 1 and "Use cuda or cuda:N" in result.stderr


def test_a_card_that_flushed_subnormals_or_tore_words_would_be_caught(gpu, monkeypatch):
    files = dict(compiler.sources())
    for sound, broken in {
        "fma.rn.f16x2": "fma.rn.ftz.f16x2",
        "st.relaxed.gpu.global.b128 [%0], w;": "st.relaxed.gpu.global.b64 [%0], a; nanosleep.u32 100; "
        "st.relaxed.gpu.global.b64 [%0+8], b;",
    }.items():
        assert sound in files["common/ptx.cuh"]
        files["common/ptx.cuh"] = files["common/ptx.cuh"].replace(sound, broken)
    monkeypatch.setattr(compiler, "sources", lambda: files)
    plan = make_plan(doctor_model.tiny_weights(), gpu.arch, blocks=gpu.sms, shared_bytes=gpu.shared_bytes)
    gpu.make_current()
    kernels = Kernels(gpu, replace(plan, tuning=replace(plan.tuning, tagged=True)))
    failed = [p.name for p in PRIMITIVES if not check_primitive(kernels, p)[0]]
    assert failed == ["f16 subnormals"]
    passed, detail = kernels.tear_words(0.2)
    assert not passed and not detail.startswith("0 torn")


def plant(monkeypatch, layer, role):
    """The card gets one matrix with its rows out of order, and the reference does not."""
    upload = cuda.upload_weights

    def upload_spoiled(gpu, weights, *rest):
        layers = list(weights.layers)
        if layer < len(layers):
            matrix = layers[layer].matrices[role]
            layers[layer] = edited(layers[layer], **{role: with_rows(matrix, np.arange(matrix.rows) ^ 1)})
        return upload(gpu, replace(weights, layers=tuple(layers)), *rest)

    monkeypatch.setattr(cuda, "upload_weights", upload_spoiled)


@pytest.mark.slow
def test_wrong_logits_fail_the_command_and_are_traced_to_their_stage(run_doctor, monkeypatch):
    plant(monkeypatch, 1, "ffn_up")
    result = run_doctor()
    assert result.exit_code == 1 and "What failed: logits." in result.stderr
    assert "The first to differ is layer 1's gate and up projection" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "role", "named"),
    [
        (0, "attn_k", "layer 0's QKV projection"),
        (0, "attn_output", "layer 0's output projection"),
        (0, "ffn_down", "layer 0's down projection"),
        (1, "attn_v", "layer 1's QKV projection"),
        (2, "attn_q", "the head"),
    ],
)
def test_the_first_stage_that_differs_is_the_one_named(monkeypatch, layer, role, named):
    plant(monkeypatch, layer, role)
    assert doctor_model.first_difference(doctor_model.tiny_weights(), 0).startswith(named)


@pytest.mark.slow
def test_a_wrong_rotation_is_blamed_on_attention(monkeypatch):
    upload = cuda.upload_weights

    def upload_spoiled(gpu, weights, plan, *rest):
        return upload(gpu, weights, replace(plan, config=with_rope(plan.config, magnitude=1.2)), *rest)

    monkeypatch.setattr(cuda, "upload_weights", upload_spoiled)
    assert doctor_model.first_difference(doctor_model.tiny_weights(), 0).startswith("layer 0's attention")
