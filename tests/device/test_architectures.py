"""Each architecture on the kernel, from its checkpoint to its logits, against transformers."""

import pytest

from monokernel.loader.convert.conversion import convert
from monokernel.loader.model import load_model
from tests.device.drive import TOLERANCE, logits_of, reference, reference_logits, room, worst_error
from tests.loader.convert.checkpoints import tiny_checkpoint
from tests.loader.oracles import transformers_logits
from tests.loader.test_llama_cpp import OTHER_FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_the_kernel_gives_transformers_logits(open_device, tmp_path, name):
    tiny_checkpoint(tmp_path / "source", dtype="F32", **OTHER_FAMILIES[name])
    ids = list(range(3, 300, 5))
    theirs = transformers_logits(tmp_path / "source", ids)
    weights = load_model(convert(tmp_path / "source", tmp_path / "m.gguf", "F16")).weights
    device = open_device(weights)
    # This is 0 unless the kernel's rounding flips a near tie between experts.
    flipped = reference_logits(device, weights, ids) - logits_of(reference(weights, room(1, len(ids))), ids)
    error = worst_error(logits_of(device, ids, (16, 1, 7)), theirs + flipped)
    print(f"{name}: {error:.1e}")
    assert error < TOLERANCE
