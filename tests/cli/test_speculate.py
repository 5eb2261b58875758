"""The commands draft by lookup where that pays, and `Engine` only when it is asked."""

import pytest

from monokernel import Engine
from tests.models import tiny_gguf


@pytest.fixture
def gpu(scripted):
    scripted.name = "cuda:0"
    return scripted


def looked_up(device):
    (found,) = {row.sampling.lookup for rows, _ in device.launches for row in rows if row.sampling}
    return found


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
@pytest.mark.parametrize(("options", "expected"), [([], True), (["--speculate", "off"], False)])
def test_a_command_looks_up_on_a_gpu_unless_told_not_to(
    cli, gpu, tiny_model, monkeypatch, command, options, expected
):
    monkeypatch.setattr(
        "monokernel.runtime.server.process.serve", lambda engine, *_: engine.generate("hi").result()
    )
    port = ["--port", 0] if command == "serve" else []
    assert cli(command, "-m", tiny_model, *port, *options, stdin="hi\n").exit_code == 0
    assert looked_up(gpu) == expected


@pytest.mark.parametrize(("options", "expected"), [([], False), (["--speculate", "lookup"], True)])
@pytest.mark.parametrize("costly", ["cpu", "experts"])
def test_where_rows_are_not_free_it_does_only_when_told(cli, scripted, tmp_path, costly, options, expected):
    scripted.name = "cpu" if costly == "cpu" else "cuda:0"
    shape = {"architecture": "qwen3moe", "ffn": 256, "experts": 4, "chosen": 2} if costly == "experts" else {}
    assert cli("generate", "-m", tiny_gguf(tmp_path / "m.gguf", **shape), *options, "hi").exit_code == 0
    assert looked_up(scripted) == expected


def test_an_engine_does_not_by_default(gpu, tiny_model):
    with Engine(tiny_model, max_context=128) as engine:
        engine.generate("hi").result()
    assert (engine.speculate, looked_up(gpu)) == ("off", False)
