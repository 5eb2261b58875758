"""`monokernel convert`."""

from __future__ import annotations

import click


@click.command("convert")
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", required=True, help="The GGUF file to write.")
@click.option(
    "--type",
    "type_name",
    metavar="TYPE",
    help="Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, MXFP4_MOE, F16, BF16 or F32. Experts that are in MXFP4 stay so. "
    "Default: MXFP4_MOE for those, else Q4_0.",
)
def command(source: str, output: str, type_name: str | None) -> None:
    """Convert safetensors to a GGUF that llama.cpp also runs.

    SOURCE is a Hugging Face checkpoint folder or owner/repo.
    """
    from monokernel.loader.convert.conversion import convert

    path = convert(source, output, type_name)
    click.echo(f"Wrote {click.format_filename(path)} ({path.stat().st_size:,} bytes)")
