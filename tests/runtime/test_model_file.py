"""The model's file changes while an engine uses it."""

import os

import pytest

from monokernel import Engine, MonokernelError, SamplingParams
from monokernel.loader.model import load_model
from tests.models import tiny_gguf
from tests.runtime.scripted import ScriptedDevice


def overwrite(path):
    """In place, as `cp` does. Of the same length, so that a failure is an assertion and no SIGBUS."""
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    os.utime(path, (1, 1))


@pytest.mark.parametrize("types", ["Q4_0", "F32", "F16", "BF16"])
def test_an_open_engine_gives_the_same_logits_after_its_file_is_overwritten(tmp_path, types):
    with Engine(path := tiny_gguf(tmp_path / "m.gguf", types=types), device="cpu") as engine:
        before = engine.logits([1, 2, 3])
        overwrite(path)
        assert before.any() and (engine.logits([1, 2, 3]) == before).all()


def test_what_a_model_builds_at_first_use_does_not_read_its_file(tmp_path, tiny_model):
    model, same = load_model(path := tiny_gguf(tmp_path / "m.gguf")), load_model(tiny_model)
    overwrite(path)
    asked = [{"role": "user", "content": "the<think>"}]
    assert (model.template.encode(asked), model.end_tokens) == (same.template.encode(asked), same.end_tokens)


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 100)])
def test_a_file_that_changed_before_the_device_read_it_is_refused(tmp_path, change):
    model = load_model(path := tiny_gguf(tmp_path / "m.gguf"))
    change(path)
    with pytest.raises(MonokernelError, match=r"m\.gguf changed while it was being loaded"):
        Engine(model, device="cpu")


def test_a_file_that_changes_during_the_upload_is_refused_and_the_device_freed(tmp_path, monkeypatch):
    path, device, closed = tiny_gguf(tmp_path / "m.gguf"), ScriptedDevice(64, 1), []
    device.close = lambda: closed.append(True)
    monkeypatch.setattr("monokernel.runtime.engine.open_device", lambda *_: overwrite(path) or device)
    with pytest.raises(MonokernelError, match="changed while"):
        Engine(path)
    assert closed


def test_a_file_may_be_renamed_over_or_removed_at_any_time(tmp_path):
    model = load_model(path := tiny_gguf(tmp_path / "m.gguf"))
    tiny_gguf(path, seed=1)
    with Engine(model, device="cpu") as engine:
        path.unlink()
        session = engine.session()
        session.chat("Hi", SamplingParams(max_tokens=1)).result()
        for _ in range(2):
            session.save(tmp_path / "s")
        assert engine.load_session(tmp_path / "s").tokens == session.tokens
