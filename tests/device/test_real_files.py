"""Files that llama.cpp's quantizer made, and a trained model's outliers."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from monokernel.errors import MonokernelError
from monokernel.kernel.compiler import compile_plans
from monokernel.kernel.plan import make_plan
from monokernel.loader.convert import convert
from monokernel.loader.model import DEFAULT_MODEL, load_model
from monokernel.runtime.cuda import device as cuda
from tests.device.drive import TOLERANCE, logits_of, reference, room, some_tokens, worst_error
from tests.loader.oracles import llama
from tests.models import tiny_gguf

pytestmark = pytest.mark.slow

MIXES = ["Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS", "Q8_0"]
QUESTION = "What is the capital of France?"


def check_file(open_device, path, sizes):
    model = load_model(path)
    if model.weights.config.vocab < 1000:
        tokens = some_tokens(sum(sizes))
    else:
        tokens = model.template.encode([{"role": "user", "content": QUESTION}])[: sum(sizes)]
    ours = logits_of(open_device(model.weights), tokens, sizes)
    error = worst_error(ours, logits_of(reference(model.weights, room()), tokens))
    print(f"{model.name}: worst relative error {error:.2e} over {len(tokens)} positions")
    assert error < TOLERANCE, model.name


def or_skip(fetch):
    try:
        return fetch()
    except MonokernelError as error:
        pytest.skip(f"SmolLM2 cannot be fetched: {error}")


@pytest.fixture(scope="module")
def smollm2_f16(tmp_path_factory):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on PATH")
    path = tmp_path_factory.mktemp("smollm2") / "f16.gguf"
    or_skip(lambda: convert(DEFAULT_MODEL, path, "F16"))
    yield path
    path.unlink()


def test_the_default_model(open_device):
    check_file(open_device, or_skip(lambda: load_model(DEFAULT_MODEL)).path, (16, 15, 1, 1, 4))


def test_q8_kv_costs_smollm2_a_mean_kl_under_2e_3(open_device):
    model = or_skip(lambda: load_model(DEFAULT_MODEL))
    tokens = model.tokenizer.encode((Path(__file__).parents[2] / "LICENSE").read_text())[:192]
    capacity = room(1, len(tokens))
    devices = reference(model.weights, capacity), open_device(model.weights, replace(capacity, kv_type="q8"))
    exact, ours = (log_softmax(logits_of(device, tokens).astype(float), axis=1) for device in devices)
    divergence = (np.exp(exact) * (exact - ours)).sum(axis=1)
    print(f"KL over {len(tokens)} positions: mean {divergence.mean():.1e}, most {divergence.max():.1e}")
    assert divergence.mean() < 2e-3


@pytest.mark.parametrize("mix", MIXES)
def test_smollm2_from_llama_quantize(open_device, smollm2_f16, tmp_path, mix):
    path = tmp_path / f"smollm2-{mix}.gguf"
    llama("llama-quantize", smollm2_f16, path, mix, 2)
    check_file(open_device, path, (16, 16, 2))
    path.unlink()


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_tiny_models_from_llama_quantize(open_device, gpu, tmp_path, monkeypatch, architecture):
    """Steps of up to eight rows need only one of the two builds, which halves the compilations."""
    source = tiny_gguf(tmp_path / "f16.gguf", architecture, "F16")
    paths = [tmp_path / f"{architecture}-{mix}.gguf" for mix in MIXES]
    for path, mix in zip(paths, MIXES, strict=True):
        llama("llama-quantize", source, path, mix, 1)
    card = {"blocks": gpu.sms, "shared_bytes": gpu.shared_bytes}
    compile_plans([make_plan(load_model(path).outline, gpu.arch, **card) for path in paths], [8])
    monkeypatch.setattr(cuda, "compile_plans", partial(compile_plans, row_counts=[8]))
    for path in paths:
        check_file(open_device, path, (8, 8, 8, 7, 1, 4))
