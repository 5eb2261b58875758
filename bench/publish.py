"""Files a run's results under their card, and keeps the docs' tables in step with them."""

from __future__ import annotations

import re
from pathlib import Path

from monokernel.bench.markdown import fill_in
from monokernel.bench.plots import write_plots
from monokernel.bench.store import PUBLISHED, RUN_FILE, Result, read_results, read_run, write_results
from monokernel.bench.tables import render
from monokernel.bench.targets import render_targets
from monokernel.cache import write_atomically
from monokernel.errors import MonokernelError
from monokernel.progress import notice

DOCS = PUBLISHED.parent.parent / "docs" / "benchmarks.md"
#: The parts that are published, in the order of the docs.
SECTIONS = ("decode", "prefill", "agent", "compare", "probe", "trace", "tune")


def add_run(run: Path, published: Path, *, unfinished: bool) -> list[Path]:
    """Replace the card's results with each part that the run finished, and return the files written."""
    results = {part: result for part, result in read_run(run).items() if part in SECTIONS and result["rows"]}
    chosen = {part: result for part, result in results.items() if unfinished or result["status"] == "ok"}
    if left := [part for part in results if part not in chosen]:
        notice(f"Left out, as unfinished: {', '.join(left)}. --unfinished publishes the rows that they have.")
    if not chosen:
        raise MonokernelError(f"There is no finished part in {run / RUN_FILE}. Run `bench all --out {run}`.")
    for result in chosen.values():
        _check_on_gpu(result, run / RUN_FILE)
    paths = []
    for part, result in chosen.items():
        card = "-".join(re.findall(r"[a-z0-9]+", result["card"].lower().removeprefix("nvidia")))
        write_results(path := published / card / f"{part}.json", {part: result})
        paths += [path, *write_plots({part: result}, path.parent)]
    return paths


def regenerated(docs: str, published: Path = PUBLISHED) -> str:
    """`docs` with its generated part written afresh."""
    sections = []
    for folder in sorted({path.parent for path in published.glob("*/*.json")}):
        results: dict[str, Result] = {}
        for path in sorted(folder.glob("*.json")):
            for part, result in read_results(path).items():
                _check_on_gpu(result, path)
                results[part] = result
        sections += [f"## Results: {next(iter(results.values()))['card']}\n", render_targets(results)]
        for part in filter(results.__contains__, SECTIONS):
            sections.append(render(part, results))
            if (folder / f"{part}.svg").exists():
                sections.append(
                    f"![The {part} results as a plot](../bench/results/{folder.name}/{part}.svg)\n"
                )
    body = "\n".join(filter(None, sections)) or "## Results\n\nNo GPU result has been published.\n"
    return fill_in(docs, "monokernel bench publish", body)


def publish(
    run: Path | None, published: Path = PUBLISHED, docs: Path = DOCS, *, unfinished: bool = False
) -> list[Path]:
    if not docs.exists():
        raise MonokernelError("Publishing needs a checkout: this installation has no docs/benchmarks.md.")
    paths = add_run(run, published, unfinished=unfinished) if run else []
    write_atomically(docs, regenerated(docs.read_text(encoding="utf-8"), published).encode())
    return [*paths, docs]


def _check_on_gpu(result: Result, path: Path) -> None:
    if (kind := result.get("measured_on")) != "gpu":
        raise MonokernelError(f"{path} holds a run on the {kind}. Only GPU results are published.")
