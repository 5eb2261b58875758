"""What fits on the card, what is refused, and addresses that need more than 32 bits."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from monokernel.errors import MonokernelError
from monokernel.loader.synthetic.shapes import SHAPES, Synthetic
from monokernel.loader.synthetic.weights import outline_weights
from monokernel.runtime.backends.cuda import device as cuda
from monokernel.runtime.backends.cuda import memory
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.interface import Capacity, Span
from tests.device.builds import weights_of
from tests.device.drive import (
    assert_matches_reference,
    assert_same_bits,
    logits_of,
    room,
    run_pass,
    some_tokens,
    wide_room,
)


@pytest.mark.parametrize(
    ("layers", "context", "remedy"), [(800, 32, "a smaller model"), (36, 2**21, "a shorter context")]
)
def test_what_does_not_fit_is_refused_with_its_sizes_before_any_upload(monkeypatch, layers, context, remedy):
    weights = outline_weights(replace(SHAPES["qwen3-8b"], n_layers=1).config(), "F16")
    weights = replace(
        weights,
        config=replace(weights.config, layers=weights.config.layers * layers),
        layers=weights.layers * layers,
    )
    monkeypatch.setattr(Gpu, "allocate", lambda *_: pytest.fail("memory was allocated"))
    sizes = r"[\d,]+ MiB free.* [\d,]+ MiB for weights, [\d,]+ MiB for the KV"
    with pytest.raises(MonokernelError, match=f"does not fit.*{sizes}.*{remedy}"):
        cuda.CudaDevice(weights, room(1, context))


def test_all_the_experts_must_fit_though_a_step_reads_few(monkeypatch):
    monkeypatch.setattr(Gpu, "allocate", lambda *_: pytest.fail("memory was allocated"))
    monkeypatch.setattr(Gpu, "free_bytes", lambda _: 8 << 30)
    with pytest.raises(
        MonokernelError, match=r"8,192 MiB free. It needs 11,5\d\d MiB for weights.*smaller model"
    ):
        cuda.CudaDevice(Synthetic.parse("gpt-oss-20b").outline(), room(1, 8192))


def test_the_pool_shrinks_to_the_pages_that_fit(open_device, qwen3, monkeypatch):
    plan, asked = open_device(qwen3).plan, Capacity(4, 96, 1000)
    free = plan.weight_bytes + memory.working_bytes(plan, asked) + 40 * plan.kv_page_bytes + 1
    monkeypatch.setattr(Gpu, "free_bytes", lambda _: free)
    with closing(cuda.CudaDevice(qwen3, asked)) as device:
        assert device.capacity.pages == 40
        with pytest.raises(ValueError, match="do not fit"):
            device.map_pages(0, 0, [40])
        device.map_pages(0, 0, [39])
        assert_matches_reference(device, qwen3, some_tokens(6))


@pytest.fixture
def spacious(gpu, monkeypatch):
    """Gigabytes that are never touched need no clearing, and the emulator then needs no memory for them."""
    if gpu.free_bytes() < 10 << 30:
        pytest.skip("it needs 10 GiB of GPU memory")
    zero = Gpu.zero
    monkeypatch.setattr(Gpu, "zero", lambda self, at, size: size < 1 << 30 and zero(self, at, size))


@pytest.mark.slow
def test_kv_past_4_gib_is_addressed_rightly(open_device, qwen3, spacious):
    """Each layer's pages span 4 GiB and one page, so offsets cut to 32 bits would meet on live pages."""
    pages = 2**32 // (open_device(qwen3).plan.kv_page_bytes // 2) + 1
    with closing(cuda.CudaDevice(qwen3, Capacity(1, 96, pages, prefill="wide"))) as device:
        device.map_pages(0, 0, [0, pages - 1, 1])
        wide = run_pass(device, [Span(0, 0, tokens := some_tokens(72))])
        assert_matches_reference(device, qwen3, tokens)
        assert_same_bits(wide, logits_of(device, tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "form", "bits"),
    [
        ("qwen3", "default", 32),
        ("qwen3", "barriers", 32),
        ("qwen3", "default", 36),
        ("gpt-oss", "default", 32),
    ],
)
def test_weights_past_4_gib_are_addressed_rightly(gpu, open_device, spacious, monkeypatch, model, form, bits):
    """The tapes are moved up so that the first one crosses the boundary."""
    if gpu.free_bytes() < 1.1 * 2**bits:
        pytest.skip(f"it needs {2**bits >> 30} GiB of GPU memory")
    lay_out, shift = cuda.lay_out, 2**bits - 2048

    def lay_out_high(plan):
        tapes = lay_out(plan)
        places = [offsets + shift for offsets in tapes.places]
        moved = {"starts": tapes.starts + shift, "segments": tapes.segments + np.array([shift, 0])}
        return replace(tapes, places=places, total_bytes=tapes.total_bytes + shift, **moved)

    monkeypatch.setattr(cuda, "lay_out", lay_out_high)
    device, tokens = open_device(weights_of(model), wide_room(), form), some_tokens(22)
    assert_matches_reference(device, weights_of(model), tokens)
    assert_same_bits(run_pass(device, [Span(0, 0, tokens)]), logits_of(device, tokens))
