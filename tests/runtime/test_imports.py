"""What a program pays to load: each case runs in a process of its own."""

import subprocess
import sys

REPLY = """
import sys
from monokernel import Engine, SamplingParams

with Engine(sys.argv[1], device="cpu") as engine:
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    assert engine.generate("Hi", params).result().token_ids
    assert engine.session().chat("Hi", params).result().token_ids
"""


def loaded_by(code, *arguments):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_the_package_alone_loads_nothing_but_its_errors():
    assert loaded_by("import monokernel") - loaded_by("import importlib, typing, __future__") == {
        "monokernel",
        "monokernel.errors",
    }


def test_generating_and_chatting_load_no_package_of_the_server_the_commands_or_the_hub(tiny_model):
    loaded = loaded_by(REPLY, tiny_model)
    assert "monokernel.runtime.reply" in loaded
    server = {
        "monokernel.runtime.server",
        "pydantic",
        "starlette",
        "uvicorn",
        "h11",
        "prometheus_client",
    }
    assert not loaded & {"llguidance", "asyncio"}
    assert not loaded & (server | {"monokernel.cli", "monokernel.bench", "click", "huggingface_hub", "torch"})


def test_generate_sets_up_blas_and_starts_the_context_before_numpy_loads():
    code = """
import sys
from monokernel.cli import _reply_options, main

def early_context(device):
    print(*sys.modules)
    sys.exit()

_reply_options.early_context = early_context
main.main(["generate", "Hi"])
"""
    loaded = loaded_by(code)
    assert "monokernel.cli.generate" in loaded and "numpy" not in loaded


def test_the_cuda_backend_shares_no_code_with_its_oracle():
    loaded = loaded_by("import monokernel.runtime.backends.cuda.device")
    assert "monokernel.runtime.backends.cuda.slots" in loaded
    assert "monokernel.runtime.backends.reference" not in loaded
