"""python -m monokernel.bench.worker JOB FOLDER SETTINGS: one process of `bench all`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from monokernel.bench import probe, products
from monokernel.bench.parts import run_part
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.errors import MonokernelError
from monokernel.kernel.compiler import compile_plans, compile_programs, compile_repack
from monokernel.kernel.plan import Plan, make_plan
from monokernel.loader.synthetic import write_synthetic
from monokernel.runtime.cuda import doctor_model
from monokernel.runtime.cuda.doctor_kernels import Kernels


def prepare(settings: Settings, parts: set[str]) -> None:
    """Do side by side, and before anything is timed, what the parts would each do in turn."""
    with closing(Subject(replace(settings, exported=None))) as subject:
        jobs = list(_compilations(subject, parts)) if subject.tuning else []
        if settings.exported and not Path(settings.exported).exists():
            jobs.append(partial(write_synthetic, settings.model, settings.exported))
        with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
            for job in [pool.submit(job) for job in jobs]:
                job.result()


def _compilations(subject: Subject, parts: set[str]) -> Iterator[Callable[[], object]]:
    gpu, plan = subject.gpu, subject.plan()
    plans: list[Plan] = [plan] if parts - {"doctor", "probe", "trace"} else []
    if "decode" in parts:
        plans.append(subject.plan("q8"))
    if "trace" in parts:
        plans.append(replace(plan, tuning=replace(plan.tuning, trace=True)))
    if "probe" in parts:
        yield partial(compile_programs, [probe.program(gpu.arch), *products.programs(gpu)])
    if "doctor" in parts:
        tiny = make_plan(doctor_model.tiny_weights(), gpu.arch, blocks=gpu.sms, shared_bytes=gpu.shared_bytes)
        plans.append(tiny)

        def doctors_own() -> None:
            gpu.make_current()
            Kernels(gpu, tiny)

        yield doctors_own
    yield partial(compile_plans, plans)
    for types in {frozenset(matrix.type for matrix in each.matrices) for each in plans}:
        yield partial(compile_repack, types, gpu.arch)


def main(job: str, folder: str, settings: str, *parts: str) -> None:
    try:
        if job == "prepare":
            prepare(Settings.from_json(settings), set(parts))
        else:
            run_part(job, Settings.from_json(settings), Path(folder))
    except MonokernelError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
