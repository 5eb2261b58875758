"""Many users on one prompt, and one long context, through the engine on the CUDA device."""

from dataclasses import replace

import numpy as np
import pytest

from monokernel import Engine, SamplingParams
from monokernel.jit.tuning import Tuning
from monokernel.limits import PAGE_SIZE
from monokernel.runtime.backends.cuda.device import CudaDevice
from monokernel.runtime.backends.reference import forward
from tests.models import tiny_gguf

USERS, CONTEXT = 10, 2 * Tuning().split
#: A whole attention split, a whole page, and part of another.
SHARED = np.random.default_rng(0).integers(256, size=Tuning().split + PAGE_SIZE + 7).tolist()
PARAMS = SamplingParams(temperature=1.5, top_k=0, top_p=1, min_p=0, max_tokens=4, ignore_eos=True)


def ask(engine, user, history=SHARED):
    return engine.generate([*history, user, 255 - user], replace(PARAMS, seed=user))


def opened(model, **settings):
    return Engine(model, device="cuda", max_context=CONTEXT, **settings)


@pytest.fixture(scope="module", params=["steps", "wide"])
def crowd(tiny_model, request):
    """Two turns of ten users who start at once, and every row that was launched for the first."""
    rows, decode, prefill = [], CudaDevice.decode, CudaDevice.prefill

    def recorded_prefill(device, spans):
        rows.extend(row for span in spans for row in span.rows())
        return prefill(device, spans)

    def recorded_slice(device, work, prefill_wide=CudaDevice.prefill_wide):
        rows.extend(row for span in work.spans for row in span.rows() if not work.layers.start)
        return prefill_wide(device, work)

    with opened(tiny_model, prefill=request.param) as engine:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CudaDevice, "decode", lambda self, *a: rows.extend(a[0]) or decode(self, *a))
            patch.setattr(CudaDevice, "prefill", recorded_prefill)
            patch.setattr(CudaDevice, "prefill_wide", recorded_slice)
            first = [reply.result() for reply in [ask(engine, user) for user in range(USERS)]]
        stats = engine.stats()
        histories = [[*SHARED, user, 255 - user, *first[user].token_ids] for user in range(USERS)]
        second = [reply.result() for reply in [ask(engine, *each) for each in enumerate(histories)]]
    return rows, stats, first, histories, second


def test_ten_users_on_one_prompt_prefill_it_once_and_store_it_once(crowd):
    rows, stats, first, _, _ = crowd
    assert [row.position for row in rows if row.position < len(SHARED)] == list(range(len(SHARED)))
    assert [reply.cached_tokens for reply in first] == [0] + [len(SHARED)] * (USERS - 1)
    assert (stats.pages_used, stats.pages_cached) == (0, len(SHARED) // PAGE_SIZE + USERS)


def test_a_second_turn_prefills_only_itself(crowd):
    *_, histories, second = crowd
    assert [reply.cached_tokens for reply in second] == [len(history) - 1 for history in histories]


def test_each_users_tokens_are_those_of_that_user_alone_in_one_step_launches(crowd, tiny_model):
    _, _, first, _, _ = crowd
    with opened(tiny_model, max_batch=1, burst=1) as engine:
        alone = {user: ask(engine, user).result().token_ids for user in reversed(range(USERS))}
    assert alone == {user: reply.token_ids for user, reply in enumerate(first)}
    assert len(set(map(tuple, alone.values()))) == USERS


def test_a_cached_turn_gives_the_tokens_of_a_cold_one(crowd, tiny_model):
    *_, histories, second = crowd
    with opened(tiny_model, max_batch=1) as engine:
        cold = ask(engine, 7, histories[7]).result()
    assert (cold.cached_tokens, cold.token_ids) == (0, second[7].token_ids)


def test_drafting_users_who_run_out_of_pages_lose_no_token(tiny_model, monkeypatch):
    params = replace(PARAMS, max_tokens=14, seed=3, repeat_penalty=1.3, frequency_penalty=0.5, logprobs=1)
    prompts = [[user, *SHARED[: PAGE_SIZE - 6]] for user in range(3)]
    with Engine(tiny_model, device="cuda", max_context=2 * PAGE_SIZE) as roomy:
        expected = [reply.result() for reply in [roomy.generate(prompt, params) for prompt in prompts]]

    joins, set_tokens = [], CudaDevice.set_tokens
    monkeypatch.setattr(CudaDevice, "set_tokens", lambda *given: joins.append(0) or set_tokens(*given))
    with Engine(tiny_model, device="cuda", max_context=2 * PAGE_SIZE, kv_tokens=5 * PAGE_SIZE) as tight:
        guesses = [[*each.token_ids[:9], 0, *each.token_ids[10:]] for each in expected]
        running = [tight.generate(p, params, prediction=g) for p, g in zip(prompts, guesses, strict=True)]
        replies = [reply.result() for reply in running]
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in expected]
    assert len(joins) > len(prompts), "nobody was put back to wait"
    assert all(reply.accepted for reply in replies)


@pytest.mark.slow
def test_a_context_of_32k_fills_up_and_matches_the_cpu_device(tmp_path, monkeypatch):
    size = 32768
    path = tiny_gguf(tmp_path / "long.gguf", "llama", n_layers=1, ffn=256, n_heads=1, n_kv_heads=1)
    # Each eighth has a token of its own, so one that attention misses shows in the average.
    prompt = [65 + 8 * position // size for position in range(size - 8)]
    with Engine(path, device="cuda", max_batch=2, max_context=size) as engine:
        reply = engine.generate(prompt, replace(PARAMS, max_tokens=None, seed=1)).result()
        scores = engine.log_probs(prompt + reply.token_ids, len(prompt))
        assert (reply.finish_reason, len(reply.token_ids)) == ("context_full", 8)
        assert engine.stats().cached_tokens == len(prompt) - 1

    with Engine(path, device="cpu", max_batch=1, max_context=size) as cpu:
        with monkeypatch.context() as patch:  # In a model's only layer, no key or value depends on attention.
            patch.setattr(forward, "_attend", lambda q, *_: q)
            cpu.generate(prompt, replace(PARAMS, max_tokens=1)).result()
        expected = cpu.log_probs(prompt + reply.token_ids, len(prompt))
    np.testing.assert_allclose(scores, expected, atol=5e-3)
