"""Outside sources of truth: llama.cpp's programs and the shared test data."""

import ast
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from huggingface_hub import constants

from monokernel import Engine

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared(name):
    if not (SHARED / name).exists():
        source = "https://github.com/ggml-org/llama.cpp/blob/master/models/" + name.removeprefix("vocab/")
        pytest.skip(f"This needs a file of llama.cpp's. Save {source} as {SHARED / name}")
    return SHARED / name


def on_hub(repo):
    """Skips if the hub does not answer for `repo`. It is asked directly, so no error of ours can skip."""
    try:
        urlopen(f"{constants.ENDPOINT}/api/models/{repo}", timeout=15).close()
    except OSError as error:
        pytest.skip(f"{repo} is out of reach: {error}")
    return repo


def llama(program, *arguments, stdin=b""):
    """Run one of llama.cpp's programs, and return its stdout."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    done = subprocess.run([program, *map(str, arguments)], input=stdin, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_tokenize(path, text, *flags):
    flags = ("--ids", "--log-disable", "--no-escape", "--stdin", *flags)
    return ast.literal_eval(llama("llama-tokenize", "-m", path, *flags, stdin=text.encode()).strip())


def llama_last_logits(path, text, folder):
    """The ids that llama.cpp makes of `text`, and its logits after the last."""
    llama("llama-debug", "-m", path, "-p", text, "-t", 1, "--save-logits", "--logits-output-dir", folder)
    stem = Path(folder) / f"llamacpp-{Path(path).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def transformers_logits(folder, ids):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    options = {"ignore_mismatched_sizes": sees}  # Its vision tensors are stubs.
    if hasattr(config, "quantization_config"):  # Else it would fetch kernels for a GPU.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    with torch.no_grad():
        model = kind.from_pretrained(folder, **options).float()
        return model(input_ids=torch.tensor([ids])).logits[0].numpy()


def our_logits(path, ids):
    with Engine(path, device="cpu", max_context=len(ids) + 1) as engine:
        return engine.logits(ids)


def relative_error(ours, theirs):
    """The worst relative L2 error over the leading axes."""
    return float(np.max(np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)))
