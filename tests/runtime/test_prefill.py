"""`prefill=` on the cpu device."""

import numpy as np
import pytest

from monokernel import Engine, MonokernelError, SamplingParams
from monokernel.runtime.backends.reference import device as reference
from monokernel.runtime.scheduler import passes

IDS = np.random.default_rng(0).integers(256, size=90).tolist()
SEEDED = SamplingParams(temperature=1, seed=1, max_tokens=3, logprobs=2, ignore_eos=True)


@pytest.fixture
def slices(monkeypatch):
    """All that the cpu device runs. A pass has up to 70 tokens, and a slice one layer."""
    log, run = [], reference.ReferenceDevice.prefill_wide
    monkeypatch.setattr(reference, "WIDE_TOKENS", 70)
    monkeypatch.setattr(passes, "ALONE_SECONDS", 0)
    monkeypatch.setattr(
        reference.ReferenceDevice, "prefill_wide", lambda d, work: log.append(work) or run(d, work)
    )
    return log


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_every_path_gives_the_same_bits_and_auto_keeps_to_steps(tiny_model, slices, kv_type):
    def results(prefill):
        with Engine(tiny_model, device="cpu", max_context=96, kv_type=kv_type, prefill=prefill) as engine:
            replies = [
                engine.generate(prompt, SEEDED) for prompt in (IDS[50:], IDS[40:45], [*IDS[50:75], 1, 2])
            ]
            logits, scores = engine.logits(IDS), engine.log_probs(IDS[::-1], 75)
            return logits.tobytes(), scores.tobytes(), [reply.result().logprobs for reply in replies]

    expected = results("steps")
    assert results("auto") == expected and not slices
    assert results("wide") == expected
    assert {(len(work.layers), work.scored) for work in slices} == {(1, False), (1, True)}
    assert max(len(work.spans) for work in slices) == 3


def test_a_dropped_span_leaves_its_slot_and_pages_to_the_next_request(tiny_model, slices):
    def results(prefill):
        with Engine(tiny_model, device="cpu", max_batch=2, max_context=64, prefill=prefill) as engine:
            leaving, *rest = (engine.generate(ids, SEEDED) for ids in (IDS[:30], IDS[30:60], IDS[60:61]))
            engine._runner.wait(leaving._reply, lambda: bool(slices) or prefill == "steps")
            leaving.cancel()
            return [reply.result().logprobs for reply in rest]

    assert results("wide") == results("steps") and slices[1].dropped == {0}


def test_an_unknown_path_is_refused_by_name(tiny_model):
    with pytest.raises(MonokernelError, match=r"prefill.*fast"):
        Engine(tiny_model, device="cpu", prefill="fast")
