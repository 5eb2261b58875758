"""Files that llama.cpp's quantizer made, and a trained model's outliers."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from monokernel import Engine, SamplingParams
from monokernel.jit.compiler import compile_plans
from monokernel.jit.plan import make_plan
from monokernel.loader.convert.conversion import convert
from monokernel.loader.model import DEFAULT_MODEL, load_model
from monokernel.runtime.backends.cuda import device as cuda
from monokernel.runtime.backends.interface import Span
from tests.device.drive import (
    TOLERANCE,
    assert_same_bits,
    logits_of,
    reference,
    reference_logits,
    room,
    run_pass,
    some_tokens,
    wide_room,
    worst_error,
)
from tests.loader.oracles import llama, on_hub
from tests.models import tiny_gguf

pytestmark = pytest.mark.slow

MIXES = ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS", "Q8_0"]
QUESTION = "What is the capital of France?"
needs_quantizer = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH"
)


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


def check_answer(path, context=64):
    model, messages = load_model(path), [{"role": "user", "content": QUESTION}]
    with Engine(model, device="cuda", max_batch=1, max_context=context) as engine:
        reply = engine.generate(messages, SamplingParams(temperature=0, max_tokens=12)).result()
        tokens = model.template.encode(messages) + list(reply.token_ids)
        ours = engine.logits(tokens)
        error = worst_error(ours, reference_logits(engine._device, model.weights, tokens))
    print(f"{model.name}: {reply.text!r}, worst relative error {error:.2e} over {len(tokens)} positions")
    assert reply.text == "The capital of France is Paris."
    assert error < TOLERANCE


@pytest.fixture(scope="module")
def smollm2_f16(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "f16.gguf"
    convert(on_hub(DEFAULT_MODEL), path, "F16")
    yield path
    path.unlink()


def test_the_default_model(open_device):
    check_file(open_device, load_model(on_hub(DEFAULT_MODEL)).path, (16, 15, 1, 1, 4))


def test_the_default_model_has_the_same_bits_wide_and_in_steps(open_device):
    model = load_model(on_hub(DEFAULT_MODEL))
    tokens = model.template.encode([{"role": "user", "content": QUESTION}])
    device = open_device(model.weights, wide_room(2))
    assert_same_bits(run_pass(device, [Span(1, 0, tokens)]), logits_of(device, tokens))


def test_q8_kv_costs_smollm2_a_mean_kl_under_2e_3(open_device):
    model = load_model(on_hub(DEFAULT_MODEL))
    tokens = model.tokenizer.encode((Path(__file__).parents[2] / "LICENSE").read_text())[:192]
    capacity = room(1, len(tokens))
    devices = reference(model.weights, capacity), open_device(model.weights, replace(capacity, kv_type="q8"))
    exact, ours = (log_softmax(logits_of(device, tokens).astype(float), axis=1) for device in devices)
    divergence = (np.exp(exact) * (exact - ours)).sum(axis=1)
    print(f"KL over {len(tokens)} positions: mean {divergence.mean():.1e}, most {divergence.max():.1e}")
    assert divergence.mean() < 2e-3


@needs_quantizer
@pytest.mark.parametrize("mix", MIXES)
def test_smollm2_from_llama_quantize(open_device, smollm2_f16, tmp_path, mix):
    path = tmp_path / f"smollm2-{mix}.gguf"
    llama("llama-quantize", smollm2_f16, path, mix, 2)
    check_file(open_device, path, (16, 16, 2))
    path.unlink()


@needs_quantizer
def test_smollm2_1_7b_in_q4_k_m_answers(tmp_path):
    """The 135M's widths are no multiple of 256, so little of its Q4_K_M is Q4_K."""
    source, path = tmp_path / "f16.gguf", tmp_path / "smollm2-1.7b-Q4_K_M.gguf"
    convert(on_hub("HuggingFaceTB/SmolLM2-1.7B-Instruct"), source, "F16")
    llama("llama-quantize", source, path, "Q4_K_M", 2)
    source.unlink()
    check_answer(path)
    path.unlink()


def test_granite_with_experts_answers():
    """Its template adds a long system prompt."""
    check_answer(load_model(on_hub("ibm-granite/granite-3.1-1b-a400m-instruct")).path, 128)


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
