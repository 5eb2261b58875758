"""python -m monokernel.bench.worker JOB FOLDER SETTINGS: one process of `bench all`."""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from monokernel.bench import probe
from monokernel.bench.parts import run_part
from monokernel.bench.settings import Settings
from monokernel.bench.subject import Subject
from monokernel.errors import MonokernelError
from monokernel.kernel.compiler import compile_plans, compile_programs, compile_repack
from monokernel.kernel.plan import make_plan
from monokernel.loader.synthetic import write_synthetic


def prepare(settings: Settings, parts: list[str]) -> None:
    """Do side by side, and before anything is timed, what the parts would each do in turn."""
    with closing(Subject(replace(settings, exported=None))) as subject, ThreadPoolExecutor(4) as pool:
        weights = subject.model.outline
        jobs: list[Future[object]] = []
        if settings.exported:
            jobs.append(pool.submit(write_synthetic, settings.model, settings.exported))
        if tuning := subject.tuning:
            gpu = subject.gpu
            plan = make_plan(weights, gpu.arch, blocks=gpu.sms, shared_bytes=gpu.shared_bytes, tuning=tuning)
            traced = [replace(plan, tuning=replace(tuning, trace=True))] if "trace" in parts else []
            jobs += [
                pool.submit(compile_plans, [plan, *traced]),
                pool.submit(compile_repack, {matrix.type for matrix in plan.matrices}, gpu.arch),
                pool.submit(compile_programs, [probe.program(gpu.arch)] if "probe" in parts else []),
            ]
        for job in jobs:
            job.result()


def main(job: str, folder: str, settings: str, *parts: str) -> None:
    try:
        if job == "prepare":
            prepare(Settings.from_json(settings), list(parts))
        else:
            run_part(job, Settings.from_json(settings), Path(folder))
    except MonokernelError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
