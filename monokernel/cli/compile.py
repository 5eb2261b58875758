"""`monokernel compile`."""

from __future__ import annotations

import json
import os
import re

import click

from monokernel.cli._options import kv_type_option, model_option
from monokernel.errors import MonokernelError
from monokernel.limits import NARROW_ROWS, WIDE_TOKENS


@click.command("compile")
@model_option
@click.option("--arch", metavar="sm_NN", default="sm_90", show_default=True, help="The GPU architecture.")
@click.option(
    "--rows", type=click.Choice([8, 16]), default=8, show_default=True, help="Most rows in a step; 8 decodes."
)
@click.option(
    "--wide", type=click.Choice(["mma", "wgmma"]), help="The wide prefill kernel instead, in this form."
)
@click.option("--guided", is_flag=True, help="The build that constrained output uses.")
@kv_type_option
@click.option("-o", "--output", metavar="FILE", help="Write the CUBIN here.")
@click.option("--json", "as_json", is_flag=True, help="Print the resource use as one JSON object.")
def command(
    model: str,
    arch: str,
    rows: int,
    wide: str | None,
    guided: bool,
    kv_type: str,
    output: str | None,
    as_json: bool,
) -> None:
    """Compile a model's kernel and show its resource use.

    It needs no GPU. The grid is sized for the architecture's best-known card.
    """
    from monokernel.cache import write_atomically
    from monokernel.jit.builds import unspilled
    from monokernel.jit.compiler import (
        ARCHITECTURES,
        compile_guided,
        compile_kernels,
        compile_plan,
        wide_kernel,
    )
    from monokernel.jit.plan import make_plan
    from monokernel.jit.wide import THREADS
    from monokernel.loader.model import load_model

    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})", arch.lower())
    if not match or int(match[1]) not in ARCHITECTURES:
        known = ", ".join(f"sm_{number}" for number in ARCHITECTURES)
        raise MonokernelError(f"The architecture {arch!r} is not supported. Choose one of {known}.")
    if wide and guided:
        raise MonokernelError("--guided is a build of the decode kernel, so it does not go with --wide.")
    loaded = load_model(model)
    if output and loaded.path and os.path.exists(output) and loaded.path.samefile(output):
        raise MonokernelError(f"{output} is the model itself. Choose another output file.")
    plan = make_plan(loaded.outline, int(match[1]), kv_type=kv_type)
    if wide:
        binary, rows = compile_kernels([wide_kernel(plan, wide == "wgmma")])[0], WIDE_TOKENS
    else:
        binary = compile_plan(plan, rows)
    if rows == NARROW_ROWS and (modest := unspilled(plan, binary)):
        plan, binary = modest, compile_plan(modest, rows)
    if guided:
        (binary,) = compile_guided(plan, [rows])
    if output is not None:
        write_atomically(output, binary.cubin)

    facts = {
        "model": loaded.name,
        "arch": f"sm_{plan.arch}",
        "rows": rows,
        "kv_type": plan.kv_type,
        "blocks": plan.blocks,
        "threads": THREADS if wide else plan.threads,
        "registers": binary.registers,
        "shared_bytes": binary.shared_bytes,
        "stack_bytes": binary.stack_bytes,
        "spill_bytes": binary.spill_bytes,
        "cubin_bytes": len(binary.cubin),
    }
    if as_json:
        click.echo(json.dumps(facts))
    else:
        for name, value in facts.items():
            click.echo(f"{name.replace('_', ' '):14}{format(value, ',' if isinstance(value, int) else '')}")
