"""Runs llama.cpp's two benchmarks, and reads their results."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from monokernel.errors import MonokernelError

#: Seconds for each repetition, with flash attention on (True) and off.
Samples = dict[bool, list[float]]


def find_peer(given: str | None) -> Path | None:
    """llama-bench, from its own path or its folder's, or else on PATH."""
    if given is None:
        found = shutil.which("llama-bench")
    elif not (found := shutil.which(os.path.join(given, "llama-bench") if os.path.isdir(given) else given)):
        raise MonokernelError(f"There is no llama-bench to run at {given}. Name the program or its folder.")
    return Path(found).absolute() if found else None


class Peer:
    def __init__(self, bench: Path, model: Path, repeats: int) -> None:
        self._bench, self._model, self._repeats = bench, model, repeats
        self.batched_bench = shutil.which(bench.with_name("llama-batched-bench"))
        #: The build and the devices that llama-bench last reported.
        self.build: dict[str, Any] = {}

    def decode(self, context: int, steps: int, flash: Iterable[bool]) -> Samples:
        """The mean step of one user."""
        return self._llama_bench(["-p", 0, "-d", context, "-n", steps], flash, steps)

    def prefill(self, length: int, flash: Iterable[bool]) -> Samples:
        return self._llama_bench(["-p", length, "-n", 0], flash, 1)

    def decode_batch(self, users: int, context: int, steps: int, flash: Iterable[bool]) -> Samples:
        """The mean step of several users."""
        assert self.batched_bench is not None
        cache = users * -(-(context + steps) // 256) * 256  # llama.cpp pads each sequence's cache.
        shape = ["-c", cache, "-npp", context, "-ntg", steps, "-npl", ",".join([str(users)] * self._repeats)]
        samples = {}
        for on in flash:
            options = [*shape, "-fa", "on" if on else "off", "--output-format", "jsonl"]
            samples[on] = [line["t_tg"] / steps for line in self._run(self.batched_bench, options, "t_tg")]
        return samples

    def _llama_bench(self, test: Sequence[object], flash: Iterable[bool], steps: int) -> Samples:
        options = [*test, "-r", self._repeats, "-fa", ",".join(str(int(on)) for on in flash), "-o", "jsonl"]
        lines = self._run(str(self._bench), options, "samples_ns")
        self.build = {
            key: lines[0].get(key) for key in ("build_commit", "build_number", "backends", "gpu_info")
        }
        return {bool(line["flash_attn"]): [ns / 1e9 / steps for ns in line["samples_ns"]] for line in lines}

    def _run(self, program: str, options: Sequence[object], wanted: str) -> list[dict[str, Any]]:
        """The JSON lines that hold the key `wanted`."""
        command = [program, "-m", str(self._model), "-ngl", "99", *map(str, options)]
        # llama.cpp would spread the layers over every GPU that it sees.
        one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
        done = subprocess.run(
            command,
            env=os.environ | one_gpu,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        try:
            lines = [json.loads(line) for line in done.stdout.splitlines() if f'"{wanted}"' in line]
        except ValueError:
            lines = []
        if done.returncode or not lines:
            said = " ".join(done.stderr.split())[-400:] or "nothing"
            raise MonokernelError(
                f"{Path(program).name} gave no result (exit status {done.returncode}). It said: {said}"
            )
        return lines
