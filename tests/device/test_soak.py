"""The soak, on the device and on the reference."""

import pytest

from monokernel import MonokernelError
from monokernel.runtime.backends.reference.device import ReferenceDevice
from tests.soak import soak

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("device", "tokens"), [("cuda", 1_000), ("cpu", 10_000)])
def test_every_reply_is_the_one_that_it_would_be_alone(tiny_model, device, tokens):
    done = soak(tiny_model, device, 1, tokens=tokens)
    assert done["tokens"] >= tokens and all(done[x] for x in ("generate", "cancel", "fork", "compact"))


def test_a_page_that_is_not_copied_is_found(tiny_model, monkeypatch):
    monkeypatch.setattr(ReferenceDevice, "copy_page", lambda device, source, target: None)
    with pytest.raises(MonokernelError, match="but alone"):
        soak(tiny_model, "cpu", 1, tokens=10_000)
