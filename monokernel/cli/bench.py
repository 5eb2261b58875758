"""monokernel bench"""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import click

from monokernel.bench.settings import Settings, parse_tuning
from monokernel.limits import MAX_ROWS

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS = Settings()
_MAX_TOKENS = 1 << 18


class _Numbers(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "N,N,..."

    def __init__(self, most: int) -> None:
        self._each = click.IntRange(1, most)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        return tuple(sorted({self._each.convert(word, param, ctx) for word in value.split(",")}))


def _setting(name: str, kind: Any, text: str, *short: str, **more: Any) -> Callable[[F], F]:
    default = getattr(_DEFAULTS, name)
    default = ",".join(map(str, default)) if isinstance(default, tuple) else default
    flag = f"--{name.replace('_', '-')}"
    return click.option(*short, flag, type=kind, default=default, show_default=True, help=text, **more)


_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "model": _setting(
        "model", str, "GGUF file, owner/repo[:QUANT] or synthetic:NAME.", "-m", metavar="MODEL"
    ),
    "device": _setting("device", click.Choice(["cuda", "cpu"]), "CUDA_VISIBLE_DEVICES picks among GPUs."),
    "commit": _setting(
        "commit",
        str,
        "The commit to record, when git cannot tell.",
        envvar="MONOKERNEL_COMMIT",
        show_envvar=True,
    ),
    "tuning": click.option(
        "--tuning",
        default="",
        metavar="KNOB=N,...",
        help="Changes to the card's default tuning, or `default`. Either overrides a stored tuning.",
    ),
    "batches": _setting("batches", _Numbers(MAX_ROWS), "Users who decode together."),
    "contexts": _setting(
        "contexts", _Numbers(_MAX_TOKENS), "Cached tokens. Users share 3/4 of the greatest."
    ),
    "steps": _setting(
        "steps", click.IntRange(1, _MAX_TOKENS), "Timed steps. decode doubles its first column's."
    ),
    "prompts": _setting(
        "prompts", _Numbers(_MAX_TOKENS), "Prompt lengths. Deltas, agent and compare use the greatest."
    ),
    "deltas": _setting("deltas", _Numbers(_MAX_TOKENS), "New tokens after a cached prompt."),
    "repeats": _setting(
        "repeats", click.IntRange(1, 100), "Runs of a prefill, a feature, or the peer in a turn."
    ),
    "users": _setting("users", click.IntRange(1, MAX_ROWS), "The batch to measure beside one user."),
    "turns": _setting("turns", click.IntRange(1, 10_000), "Turns of each agent."),
    "tool_tokens": _setting(
        "tool_tokens", click.IntRange(1, _MAX_TOKENS >> 4), "A tool result's mean length."
    ),
    "reply_tokens": _setting("reply_tokens", click.IntRange(3, _MAX_TOKENS >> 4), "A reply's mean length."),
    "growth": _setting(
        "growth", click.IntRange(1, _MAX_TOKENS), "Tokens that an agent adds before it compacts."
    ),
    "peer": _setting("peer", str, "llama-bench, or its folder. Default: on PATH.", metavar="PATH"),
    "probe_mib": _setting("probe_mib", click.IntRange(1, 8192), "The buffer that the probes read."),
    "probe_rounds": _setting("probe_rounds", click.IntRange(1, 5000), "Repetitions in a probe."),
    "tune_seconds": _setting("tune_seconds", click.IntRange(0, 86_400), "The search's time budget."),
}
#: Each part's help and options, in the order that `all` runs them.
_PARTS = {
    "probe": ("The card's bandwidth, signalling costs and product loops.", "probe_mib probe_rounds"),
    "tune": ("Try the kernel's choices, and store the fastest.", "tuning contexts steps users tune_seconds"),
    "decode": (
        "Token-to-token time, by batch, context and feature.",
        "tuning batches contexts steps repeats users",
    ),
    "prefill": ("Time to first token, cold and for a delta.", "tuning prompts deltas repeats"),
    "agent": (
        "Persistent users with a shared prompt, tool results and compaction.",
        "tuning prompts users turns tool_tokens reply_tokens growth",
    ),
    "trace": ("Where a step's time goes. With --out, also for Perfetto.", "tuning contexts prompts users"),
    "compare": (
        "The same file on llama.cpp, interleaved.",
        "tuning contexts steps prompts repeats users peer",
    ),
}
_ALL = ("doctor", *_PARTS)
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _with_options(*names: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for name in reversed(names):
            function = _OPTIONS[name](function)
        function = click.option("--json", "as_json", is_flag=True, help="Print JSON, not tables.")(function)
        return click.option("--out", type=_FOLDER, help="Save results.json and plots here.")(function)

    return decorate


def _checked(options: dict[str, Any]) -> Settings:
    """Refuse a bad model, peer or tuning before anything is measured."""
    from monokernel.bench.peer import find_peer
    from monokernel.bench.subject import Subject

    tuning = parse_tuning(options.pop("tuning", ""))
    settings = Settings(**options, tuning=tuning)
    find_peer(settings.peer)
    with closing(Subject(settings)) as subject:
        subject.describe()
    return settings


@contextmanager
def _run_folder(out: Path | None) -> Iterator[Path]:
    from monokernel.bench.store import check_run_folder

    if out:
        check_run_folder(out)
        out.mkdir(parents=True, exist_ok=True)
        yield out
    else:
        with TemporaryDirectory(prefix="monokernel-") as folder:
            yield Path(folder)


@click.group()
def command() -> None:
    """Measure the engine and the card."""


def _add_part(part: str, text: str, names: str) -> None:
    @command.command(part, help=text)
    @_with_options("model", "device", "commit", *names.split())
    def run(out: Path | None, as_json: bool, **options: Any) -> None:
        from monokernel.bench.parts import run_part
        from monokernel.bench.plots import write_plots
        from monokernel.bench.store import read_run
        from monokernel.bench.tables import render

        with _run_folder(out) as folder:
            run_part(part, _checked(options), folder)
            results = read_run(folder)
        click.echo(json.dumps({part: results[part]}) if as_json else render(part, results))
        if out:
            write_plots({part: results[part]}, out)


for _part, (_text, _names) in _PARTS.items():
    _add_part(_part, _text, _names)


def _part_names(_context: click.Context, _parameter: click.Parameter, value: str) -> list[str]:
    names = list(dict.fromkeys(filter(None, value.split(","))))
    if unknown := [name for name in names if name not in _ALL]:
        raise click.BadParameter(f"There is no part {unknown[0]!r}. Choose from {', '.join(_ALL)}.")
    return names


@command.command("all")
@click.option(
    "--parts",
    default=",".join(_ALL),
    show_default=True,
    callback=_part_names,
    help="Run these, in this order.",
)
@click.option("--skip", default="", callback=_part_names, help="Leave these parts out.")
@click.option(
    "--time-limit",
    type=click.IntRange(1, 86_400),
    default=180,
    show_default=True,
    help="Seconds after which a part is stopped. tune gets its budget on top.",
)
@click.option(
    "--total-limit",
    type=click.IntRange(1, 86_400),
    default=470,
    show_default=True,
    help="Seconds after which the whole run is stopped.",
)
@_with_options(*_OPTIONS)
def run_all(
    parts: list[str],
    skip: list[str],
    time_limit: int,
    total_limit: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Every part, each in its own process, saving as it goes."""
    from monokernel.bench import suite
    from monokernel.bench.plots import write_plots
    from monokernel.bench.store import read_run
    from monokernel.bench.tables import render
    from monokernel.bench.targets import render_targets
    from monokernel.progress import notice

    if not (parts := [part for part in parts if part not in skip]):
        raise click.UsageError("--parts and --skip leave nothing to run.")
    results = {}
    # Unwinding stops the running part and removes the exported model.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with _run_folder(out) as folder:
            for part, result in suite.run_all(parts, _checked(options), folder, time_limit, total_limit):
                results[part] = result
                notice(f"{part}: {result['status'].partition(':')[0]} after {result['seconds']} s.")
                if not as_json:
                    click.echo(render(part, read_run(folder)))
    finally:
        signal.signal(signal.SIGTERM, previous)
    if as_json:
        click.echo(json.dumps(results))
    elif targets := render_targets(results):
        click.echo(targets)
    if out:
        write_plots(results, out)
    if failed := [part for part, result in results.items() if result["status"].startswith("failed")]:
        raise click.ClickException(f"These parts failed: {', '.join(failed)}.")


@command.command()
@click.argument("run", type=_FOLDER, required=False)
@click.option("--unfinished", is_flag=True, help="Also file the rows of parts that failed or were stopped.")
def publish(run: Path | None, unfinished: bool) -> None:
    """File the GPU results in the folder RUN under bench/results, and regenerate docs/benchmarks.md."""
    from monokernel.bench import publish

    for path in publish.publish(run, unfinished=unfinished):
        click.echo(f"Wrote {path}")
