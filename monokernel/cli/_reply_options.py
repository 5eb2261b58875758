"""The options that `generate` and `chat` share, and the engine and sampling that they stand for."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from monokernel.cli._options import engine_arguments, engine_options, together, use_one_blas_thread
from monokernel.cli._text import argument_text, read_text
from monokernel.early_context import early_context

if TYPE_CHECKING:
    from monokernel.loader.text.messages import Think
    from monokernel.runtime.engine import Engine
    from monokernel.runtime.params import SamplingParams

_FROM_FILE = "Default: the model's, else"
#: An option that has the name of a field of SamplingParams goes there, with no further word of it.
sampling_options = together(
    click.option("--think/--no-think", default=None, help="Switch reasoning, if the template has a switch."),
    click.option(
        "--reasoning-effort",
        metavar="EFFORT",
        help="none, minimal, low, medium, high, xhigh or max. For a switch, only none is off.",
    ),
    click.option(
        "-n",
        "--n-predict",
        "--max-tokens",
        "max_tokens",
        type=click.IntRange(-1),
        default=-1,
        help="Most tokens in a reply. Default: -1, no limit.",
    ),
    click.option("-s", "--seed", type=click.IntRange(-1), default=-1, help="Default: -1, a random one."),
    click.option("--temp", "temperature", type=float, help=f"0 is greedy. {_FROM_FILE} 0.8."),
    click.option("--top-k", type=int, help=f"0 is off. {_FROM_FILE} 40."),
    click.option("--top-p", type=float, help=f"1 is off. {_FROM_FILE} 0.95."),
    click.option("--min-p", type=float, help=f"0 is off. {_FROM_FILE} 0.05."),
    click.option("--repeat-penalty", type=float, help=f"Weaken recent tokens; 1 is off. {_FROM_FILE} 1."),
    click.option(
        "--repeat-last-n", "repeat_window", type=int, help=f"How many are recent; -1 is all. {_FROM_FILE} 64."
    ),
    click.option("--presence-penalty", type=float, help="Taken once from a token that the reply holds."),
    click.option("--frequency-penalty", type=float, help="Taken for each time that the reply holds it."),
)
reply_options = together(
    engine_options,
    click.option("--system", metavar="TEXT", help="The system message."),
    sampling_options,
    click.option("--min-tokens", type=click.IntRange(0), help="Fewest tokens in a reply. Default: 0."),
    click.option(
        "-l", "--logit-bias", metavar="ID+N|ID-N", multiple=True, help="Shift a token's logit. Repeatable."
    ),
    click.option("--stop", metavar="TEXT", multiple=True, help="End the reply before TEXT. Repeatable."),
    click.option("--ignore-eos", is_flag=True, help="Keep going after an end token."),
    click.option("-j", "--json-schema", metavar="SCHEMA", help="Answer in JSON that fits SCHEMA; {} is any."),
    click.option("-jf", "--json-schema-file", metavar="FILE", help="The same, read from FILE."),
    click.option("--grammar", metavar="GBNF", help="Answer in this grammar."),
    click.option("--grammar-file", metavar="FILE", help="The same, read from FILE."),
    click.option("--regex", metavar="PATTERN", help="Answer with text that PATTERN matches whole."),
)
_CONSTRAINTS = ("json_schema", "json_schema_file", "grammar", "grammar_file", "regex")
#: The options that name a file to read, which may be stdin.
_FILE_OPTIONS = ("json_schema_file", "grammar_file", "chat_template_file")


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    system: str | None
    think: Think
    params: SamplingParams
    engine_arguments: dict[str, Any]

    @classmethod
    def of(cls, *, system: str | None, **options: Any) -> ReplyOptions:
        """Check the options' values, before any model is loaded."""
        use_one_blas_thread()
        from monokernel.runtime.params import SamplingParams

        constraint = _constraint({name: options.pop(name) for name in _CONSTRAINTS})
        think, sampling = think_of(options), sampling_of(options) | constraint
        arguments = engine_arguments(**options)
        sampling["stop"] = [argument_text("--stop", text) for text in sampling["stop"]]
        sampling["logit_bias"] = dict(map(_bias, sampling["logit_bias"]))
        return cls(system and argument_text("--system", system), think, SamplingParams(**sampling), arguments)

    def open_engine(self, *, templated: bool = True) -> Engine:
        """The card's context and the template's process start beside the imports."""
        with early_context(self.engine_arguments["device"]):
            from monokernel.loader.text import sandbox

            if templated:
                sandbox.start_early()
            from monokernel.runtime.engine import Engine

            return Engine(max_batch=1, **self.engine_arguments)


def sampling_of(options: dict[str, Any]) -> dict[str, Any]:
    """Take the fields of SamplingParams out of click's options."""
    from monokernel.runtime.params import SamplingParams

    sampling = {f.name: options.pop(f.name) for f in fields(SamplingParams) if f.name in options}
    return sampling | {name: None for name in ("max_tokens", "seed") if sampling[name] == -1}


def think_of(options: dict[str, Any]) -> Think:
    """Take the switch and the effort out of click's options."""
    from monokernel.loader.text.messages import EFFORTS

    think: bool | None = options.pop("think")
    effort: str | None = options.pop("reasoning_effort")
    if effort is None:
        return think
    if effort not in EFFORTS:
        raise click.UsageError(f"--reasoning-effort takes one of {', '.join(EFFORTS)}, not {effort!r}.")
    if think == (effort == "none"):
        raise click.UsageError(f"--{'' if think else 'no-'}think contradicts --reasoning-effort {effort}.")
    return effort


def _constraint(options: dict[str, str | None]) -> dict[str, Any]:
    """The field of SamplingParams that the options set, if any."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return {}
    if len(given) > 1:
        raise click.UsageError(f"A reply takes one constraint, not {' and '.join(map(_flag, given))}.")
    ((name, value),) = given.items()
    field = name.removesuffix("_file")
    source, text = (
        (_flag(name), argument_text(_flag(name), value)) if field == name else (value, read_text(value))
    )
    return {field: _schema(text, source) if field == "json_schema" else text}


def _schema(text: str, source: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = " To read that file, use --json-schema-file." if os.path.isfile(text) else ""
        raise click.UsageError(f"{source} is not JSON: {error}.{remedy}") from None
    if not isinstance(schema, dict):
        raise click.UsageError(f'{source} must be a JSON object, such as {{"type": "integer"}}.')
    return schema


def check_one_reads_stdin(options: dict[str, Any], *readers: str) -> None:
    """`readers` are those that the command has besides the options."""
    readers += tuple(_flag(name) for name in _FILE_OPTIONS if options[name] == "-")
    if len(readers) > 1:
        raise click.UsageError(f"{readers[0]} and {readers[1]} cannot both come from stdin.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _bias(text: str) -> tuple[int, float]:
    if match := re.fullmatch(r"([0-9]{1,10})([+-](?:[0-9]+\.?[0-9]*|\.[0-9]+|inf))", text):
        return int(match[1]), float(match[2])
    raise click.UsageError(
        f"--logit-bias takes a token id and a shift, as in 15+2.5 or 15-inf, not {text!r}."
    )
