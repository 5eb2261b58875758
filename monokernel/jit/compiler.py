"""Compiles the CUDA sources to CUBINs with NVRTC, through a cache on disk. It needs no GPU."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from monokernel.cache import cache_dir, write_atomically
from monokernel.errors import MonokernelError
from monokernel.jit.header import kernel_header, repack_header
from monokernel.jit.nvrtc import load_nvrtc
from monokernel.jit.plan import ARCHITECTURES, Plan
from monokernel.jit.wide import has_wgmma, ring_of, wide_header
from monokernel.progress import notice, progress

__all__ = [
    "ARCHITECTURES",
    "Binary",
    "Program",
    "compile_guided",
    "compile_kernels",
    "compile_plan",
    "compile_plans",
    "compile_programs",
    "compile_repack",
    "nvrtc_version",
]

_CACHE_VERSION = 1
# With contraction off, every FMA is one that the source spells out, so the 8- and 16-row builds round alike.
_OPTIONS = ("-std=c++17", "-default-device", "-lineinfo", "--fmad=false", "--ptxas-options=-v")


@dataclass(frozen=True, slots=True)
class Binary:
    """A CUBIN, and the most that any kernel in it uses."""

    cubin: bytes
    registers: int
    stack_bytes: int
    spill_bytes: int
    shared_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Program:
    """A source file under csrc, with the config.cuh and the architecture to compile it for."""

    name: str
    config: str
    arch: int
    #: Whether it may use what only this very architecture has.
    specific: bool = False

    @property
    def cache_path(self) -> Path:
        key = json.dumps([_CACHE_VERSION, nvrtc_version(), _OPTIONS, astuple(self), included(self.name)])
        return cache_dir() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def compile_plan(plan: Plan, rows: int = 8) -> Binary:
    """The kernel for steps of up to `rows` rows, which is 8 or 16."""
    return compile_plans([plan], [rows])[0]


def compile_plans(plans: Sequence[Plan], row_counts: Sequence[int] = (8, 16)) -> list[Binary]:
    """Each plan's builds, one after the other."""
    return compile_kernels([step_kernel(plan, rows) for plan in plans for rows in row_counts])


def compile_guided(plan: Plan, row_counts: Sequence[int] = (8, 16)) -> list[Binary]:
    """The builds that constrained output needs."""
    return compile_kernels([step_kernel(plan, rows, guided=True) for rows in row_counts])


@dataclass(frozen=True, slots=True)
class Source:
    """A kernel's programs, each leaner than the one before it, and the shared memory that they take."""

    programs: Sequence[Program]
    shared_bytes: int


def step_kernel(plan: Plan, rows: int, *, guided: bool = False) -> Source:
    configs = (kernel_header(plan, rows, lean=lean, guided=guided) for lean in range(3))
    programs = [Program("monokernel.cu", config, plan.arch, plan.tuning.lend_registers) for config in configs]
    return Source(programs, plan.shared_bytes)


def wide_kernel(plan: Plan, wgmma: bool = False) -> Source:
    if wgmma and not has_wgmma(plan):
        raise MonokernelError(f"wgmma needs sm_90, not sm_{plan.arch}.")
    configs = dict.fromkeys(wide_header(plan, wgmma=wgmma, lean=lean) for lean in range(2))
    programs = [Program("prefill.cu", config, plan.arch, specific=wgmma) for config in configs]
    return Source(programs, ring_of(plan).shared_bytes)


def compile_kernels(kernels: Sequence[Source], later: Iterable[Program] = ()) -> list[Binary]:
    """A build that spills gives way to a lean one that spills less. `later` is as for `compile_programs`."""
    binaries = compile_programs([kernel.programs[0] for kernel in kernels], later)
    for lean in (1, 2):
        spilling = [i for i, b in enumerate(binaries) if b.spill_bytes and lean < len(kernels[i].programs)]
        for i, leaner in zip(
            spilling, compile_programs([kernels[i].programs[lean] for i in spilling]), strict=True
        ):
            binaries[i] = min(binaries[i], leaner, key=lambda binary: binary.spill_bytes)
    return [replace(b, shared_bytes=k.shared_bytes) for b, k in zip(binaries, kernels, strict=True)]


def repack_program(types: Iterable[str], arch: int) -> Program:
    return Program("repack.cu", repack_header(types), arch)


def compile_repack(types: Iterable[str], arch: int) -> Binary:
    return compile_programs([repack_program(types, arch)])[0]


def compile_programs(programs: Sequence[Program], later: Iterable[Program] = ()) -> list[Binary]:
    """Those that are not cached compile side by side, since NVRTC releases the GIL.

    Cores that they leave idle put the first of `later` in the cache. It is not read if all are cached.
    """
    binaries = {program: binary for program in programs if (binary := _cached(program))}
    if missing := list(dict.fromkeys(program for program in programs if program not in binaries)):
        cores = len(os.sched_getaffinity(0))
        others = (program for program in later if program not in missing and not _cached(program))
        binaries |= _compile_side_by_side([*missing, *islice(others, max(cores - len(missing), 0))], cores)
    return [binaries[program] for program in programs]


def _compile_side_by_side(programs: Sequence[Program], cores: int) -> dict[Program, Binary]:
    name, *others = {program.name for program in programs}
    label = f"Compiling {'the kernels' if others else name} for sm_{programs[0].arch}"
    with progress(label, len(programs), units="builds") as advance:
        pool = ThreadPoolExecutor(cores)
        try:
            jobs = {program: pool.submit(_compile, program) for program in programs}
            for job in as_completed(jobs.values()):
                job.result()
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
    return {program: job.result() for program, job in jobs.items()}


@cache
def sources() -> Mapping[str, str]:
    """Each file's text, by the name under which it is included."""
    folder = Path(__file__).parent.parent / "csrc"
    paths = sorted(folder.rglob("*.cu*"))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def included(name: str) -> dict[str, str]:
    """That source file, and all that it includes."""
    files, waiting = {}, [name]
    while waiting:
        if (name := waiting.pop()) in sources() and name not in files:
            files[name] = sources()[name]
            waiting += re.findall(r'#include "(.+)"', files[name])
    return dict(sorted(files.items()))


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = load_nvrtc().nvrtcVersion()
    return major, minor


def _cached(program: Program) -> Binary | None:
    with suppress(OSError, ValueError, TypeError):
        digest, usage, cubin = program.cache_path.read_bytes().split(b"\n", 2)
        if digest == _digest(usage, cubin):
            return Binary(cubin, *json.loads(usage))
    return None


def _compile(program: Program) -> Binary:
    files = {**sources(), "config.cuh": program.config}
    cubin, log = _run_nvrtc(program.name, files, program.arch, program.specific)
    patterns = (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores")
    figures = [max(int(n) for n in re.findall(pattern, log)) for pattern in patterns]
    usage = json.dumps(figures).encode()
    try:
        write_atomically(program.cache_path, b"\n".join([_digest(usage, cubin), usage, cubin]))
    except MonokernelError as error:
        notice(f"The kernel will be compiled again next time. {error}")
    return Binary(cubin, *figures)


def _digest(usage: bytes, cubin: bytes) -> bytes:
    return hashlib.sha256(usage + cubin).hexdigest().encode()


def _run_nvrtc(name: str, files: Mapping[str, str], arch: int, specific: bool = False) -> tuple[bytes, str]:
    options = [f"--gpu-architecture=sm_{arch}{'a' * specific}", *_OPTIONS]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # A hit in that cache leaves resource use out of the log.
    nvrtc = load_nvrtc()
    version = ".".join(map(str, nvrtc_version()))

    def call(function: Any, *args: Any) -> Any:
        status, *results = function(*args)
        if status:
            raise MonokernelError(f"NVRTC {version} failed in {function.__name__}: {status.name}.")
        return results[0] if results else None

    if arch not in call(nvrtc.nvrtcGetSupportedArchs):
        raise MonokernelError(
            f"NVRTC {version} cannot compile for sm_{arch}. Upgrade cuda-python and cuda-toolkit[nvrtc]."
        )
    headers = {key.encode(): text.encode() for key, text in files.items() if key != name}
    program = call(
        nvrtc.nvrtcCreateProgram,
        files[name].encode(),
        name.encode(),
        len(headers),
        [*headers.values()],
        [*headers],
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise MonokernelError(f"NVRTC {version} cannot compile {name} for sm_{arch}:\n{text}")
        cubin = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
