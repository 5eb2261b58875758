"""The model and the device under test, and the facts about them that go with every result."""

from __future__ import annotations

import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import monokernel
from monokernel.bench.settings import Settings
from monokernel.errors import MonokernelError
from monokernel.jit.builds import unspilled
from monokernel.jit.compiler import compile_plan, nvrtc_version
from monokernel.jit.plan import Plan, make_plan
from monokernel.jit.tape import lay_out
from monokernel.jit.tuned import load_tuned
from monokernel.jit.tuning import MEASURED, Tuning, default_tuning
from monokernel.loader.model import Model, display_name, load_model
from monokernel.loader.synthetic.shapes import PREFIX, Synthetic, write_synthetic
from monokernel.runtime.backends.cuda import memory
from monokernel.runtime.backends.cuda.device import CudaDevice
from monokernel.runtime.backends.cuda.driver import Gpu
from monokernel.runtime.backends.cuda.upload import staging_bytes
from monokernel.runtime.engine import Engine
from monokernel.runtime.sizes import kv_capacity

#: The folder that holds the package. In a checkout, that is its root.
ROOT = Path(monokernel.__file__).resolve().parent.parent


class Skipped(Exception):
    """A part cannot run here, for the reason given."""


class Subject:
    def __init__(self, settings: Settings) -> None:
        if settings.tuning is not None and settings.device != "cuda":
            raise MonokernelError("--tuning acts on the CUDA kernel, and the device is cpu.")
        self.settings = settings
        self._gpu = gpu = Gpu() if settings.device == "cuda" else None
        self.kind = "cpu" if gpu is None else "emulator" if gpu.name.startswith("Emulated") else "gpu"
        self._nvml: Any = None
        if gpu and self.kind == "gpu":
            with suppress(Exception):  # NVML may be absent, and a result without clocks is still a result.
                import pynvml

                pynvml.nvmlInit()
                self._card = pynvml.nvmlDeviceGetHandleByPciBusId(gpu.pci_bus_id())
                self._nvml = pynvml

    @property
    def gpu(self) -> Gpu:
        if self._gpu is None:
            raise Skipped("it measures the CUDA kernel, and the device is cpu")
        return self._gpu

    @cached_property
    def model(self) -> Model:
        return load_model(self.settings.exported or self.settings.model)

    @cached_property
    def tuning(self) -> Tuning | None:
        """The stored winner, unless the settings fix one. None on the cpu."""
        return self._tuning(self.settings.tuning) if self._gpu else None

    def _tuning(self, changes: dict[str, Any] | None) -> Tuning:
        gpu = self.gpu
        stored = load_tuned(self.model.outline, gpu.name, gpu.sms) if changes is None else None
        tuning = stored or replace(default_tuning(gpu.arch), **(changes or {}))
        if stored or changes or gpu.arch in MEASURED or tuning == tuning.plain:
            return tuning
        plan = self._plan(tuning, "f16")  # As in `Engine`, an untimed default gives way where it would spill.
        return (unspilled(plan, compile_plan(plan)) or plan).tuning

    def plan(self, kv_type: str = "f16") -> Plan:
        return self._plan(self.tuning, kv_type)

    def _plan(self, tuning: Tuning | None, kv_type: str) -> Plan:
        gpu, weights = self.gpu, self.model.outline
        return make_plan(
            weights, gpu.arch, blocks=gpu.sms, shared_bytes=gpu.shared_bytes, tuning=tuning, kv_type=kv_type
        )

    @cached_property
    def checks(self) -> bool:
        """Whether `Engine` takes this tuning by itself, and so puts it through the first-use check."""
        return self._gpu is not None and self.tuning == self._tuning(None)

    def engine(self, users: int, context: int, *, checked: bool = False, **options: Any) -> Engine:
        """It runs the subject's tuning, and never the plain forms in its place.

        Prompts are timed on one that is `checked`, as a user's is, since the check decides how they run.
        """
        s = self.settings
        options |= {"device": s.device, "prefill": s.prefill, "max_batch": users, "max_context": context}
        if checked and self.checks:
            engine = Engine(self.model, **options)
            ran = cast(CudaDevice, engine._device).plan.tuning
            if ran == self.tuning or ran != ran.plain:
                return engine
            engine.close()
        return Engine(self.model, _tuning=self.tuning, **options)

    def beside(self, model: str) -> Subject:
        """Another model, with these settings. Close it."""
        return Subject(replace(self.settings, model=model, exported=None))

    def holds(self, context: int) -> bool:
        """Whether the card has room for the model and one such context. It makes no weights."""
        if (gpu := self._gpu) is None:
            return True
        gpu.make_current()
        plan, free, total = self.plan(), gpu.free_bytes(), gpu.total_bytes()
        staging = staging_bytes(self.model.outline, lay_out(plan))
        try:
            memory.fit(plan, kv_capacity(2, context, "f16", None), staging, free, total, gpu.name)
        except MonokernelError:
            return False
        return True

    @contextmanager
    def model_file(self) -> Iterator[Path]:
        """The model as a GGUF, exported for the time being if need be."""
        if self.model.path:
            yield self.model.path
            return
        with TemporaryDirectory(prefix="monokernel-") as folder:
            write_synthetic(self.model.name, path := Path(folder) / "model.gguf")
            yield path

    def describe(self) -> dict[str, Any]:
        facts = {
            "measured_on": self.kind,
            "card": self._gpu.name if self._gpu else "NumPy reference device",
            "commit": self.settings.commit or checkout_commit(),
            "model": model_name(self.settings.model),
            "synthetic": self.model.synthetic,
            "prefill": self.settings.prefill,
            "python": platform.python_version(),
            "host_cores": os.cpu_count(),
        }
        if self._gpu is None or self.tuning is None:
            return facts
        driver = None
        if self._nvml:
            with suppress(self._nvml.NVMLError):
                driver = self._nvml.nvmlSystemGetDriverVersion()
        return facts | {
            "sms": self._gpu.sms,
            "driver": driver,
            "cuda": "{}.{}".format(*self._gpu.cuda_version),
            "nvrtc": "{}.{}".format(*nvrtc_version()),
            "tuning": asdict(self.tuning),
        }

    def clocks(self) -> dict[str, int]:
        """What NVML can tell of the card at this moment. `throttle` is its mask of reasons."""
        if (nvml := self._nvml) is None:
            return {}
        readings: dict[str, Callable[[], int]] = {
            "sm_mhz": lambda: nvml.nvmlDeviceGetClockInfo(self._card, nvml.NVML_CLOCK_SM),
            "memory_mhz": lambda: nvml.nvmlDeviceGetClockInfo(self._card, nvml.NVML_CLOCK_MEM),
            "watts": lambda: nvml.nvmlDeviceGetPowerUsage(self._card) // 1000,
            "throttle": lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card),
        }
        found = {}
        for name, read in readings.items():
            with suppress(nvml.NVMLError, AttributeError):
                found[name] = int(read())
        return found

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()


def model_name(spec: str) -> str:
    """The name in a result, which holds no folder. It loads nothing."""
    return Synthetic.parse(spec).name if spec.startswith(PREFIX) else display_name(spec)


def checkout_commit() -> str | None:
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "-C", str(ROOT)]
            head, changes = (
                subprocess.run([*command, *words], capture_output=True, text=True, check=True, timeout=10)
                for words in (["rev-parse", "--short", "HEAD"], ["status", "--porcelain", "-uno"])
            )
            return head.stdout.strip() + ("-dirty" if changes.stdout else "")
    return None
