"""`monokernel generate`."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from monokernel.cli._options import device_option, encoding_option, model_option, pre_tokenizer_option
from monokernel.cli._text import argument_text, read_text, write_text

if TYPE_CHECKING:
    from monokernel.runtime.completion import Completion
    from monokernel.runtime.generation import Generation

_FROM_FILE = "Default: the model's, else"


@click.command("generate")
@click.argument("prompt", required=False)
@model_option
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from FILE; - is stdin.")
@encoding_option
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--think/--no-think", default=None, help="Switch reasoning, if the template has a switch.")
@click.option("--chat-template", metavar="JINJA", help="Use this Jinja text as the chat template.")
@click.option("--chat-template-file", metavar="FILE", help="The same, read from FILE.")
@pre_tokenizer_option
@click.option(
    "-n",
    "--n-predict",
    "--max-tokens",
    "max_tokens",
    type=click.IntRange(-1),
    default=-1,
    help="Most tokens to generate. Default: -1, no limit.",
)
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(0),
    help="Context in tokens; 0 is the model's. Default: that, up to 8192.",
)
@click.option("-s", "--seed", type=click.IntRange(-1), default=-1, help="Default: -1, a random one.")
@click.option("--temp", "temperature", type=float, help=f"0 is greedy. {_FROM_FILE} 0.8.")
@click.option("--top-k", type=int, help=f"0 is off. {_FROM_FILE} 40.")
@click.option("--top-p", type=float, help=f"1 is off. {_FROM_FILE} 0.95.")
@click.option("--min-p", type=float, help=f"0 is off. {_FROM_FILE} 0.05.")
@click.option("--repeat-penalty", type=float, help="Only 1, off, is supported.")
@click.option("--presence-penalty", type=float, help="Only 0, off, is supported.")
@click.option("--frequency-penalty", type=float, help="Only 0, off, is supported.")
@click.option("--stop", metavar="TEXT", multiple=True, help="End the reply before TEXT. Repeatable.")
@click.option("--ignore-eos", is_flag=True, help="Keep going after an end token.")
@device_option
@click.option("--kv-type", type=click.Choice(["f16", "q8"]), default="f16", help="Only f16 is supported.")
@click.option(
    "--speculate", type=click.Choice(["off", "lookup"]), default="off", help="Only off is supported."
)
@click.option("--burst", type=click.IntRange(1), help="Most steps in one launch. Default and ceiling: 64.")
@click.option("--json", "as_json", is_flag=True, help="Print the finished Completion as one JSON object.")
def command(
    *,
    prompt: str | None,
    model: str,
    file: str | None,
    encoding: str | None,
    system: str | None,
    raw: bool,
    think: bool | None,
    chat_template: str | None,
    chat_template_file: str | None,
    pre_tokenizer: str | None,
    max_tokens: int,
    context: int | None,
    seed: int,
    stop: tuple[str, ...],
    device: str,
    kv_type: str,
    speculate: str,
    burst: int | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Stream a reply to a prompt.

    The prompt is PROMPT, or -f FILE, or stdin. It is taken literally: backslashes and the spellings of
    control tokens stay text.
    """
    # The cpu device's products are small. On a busy machine, threads make its first token several times
    # slower. NumPy reads this when it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from monokernel.runtime.engine import Engine
    from monokernel.runtime.params import SamplingParams

    if raw and any(option is not None for option in (system, think, chat_template, chat_template_file)):
        raise click.UsageError(
            "--raw skips the chat template, so --system, --think and a template cannot act."
        )
    if chat_template_file is not None:
        if chat_template is not None:
            raise click.UsageError("Give --chat-template or --chat-template-file, not both.")
        chat_template = read_text(chat_template_file)
    params = SamplingParams(
        max_tokens=None if max_tokens == -1 else max_tokens,
        seed=None if seed == -1 else seed,
        stop=[argument_text("--stop", text) for text in stop],
        **sampling,
    )
    text = _prompt_text(prompt, file, encoding)
    if not text and not raw:
        raise click.UsageError("The prompt is empty. Give it as an argument, with -f FILE, or on stdin.")
    messages = [{"role": "user", "content": text}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": argument_text("--system", system)})

    with Engine(
        model,
        device=device,
        max_batch=1,
        max_context=context,
        kv_type=kv_type,
        speculate=speculate,
        burst=burst,
        pre_tokenizer=pre_tokenizer,
        chat_template=chat_template,
    ) as engine:
        generation = engine.generate(text if raw else messages, params, think=think)
        try:
            _follow(generation, as_json)
        except KeyboardInterrupt:
            generation.cancel()
            _conclude(generation.result(), as_json)
            raise
        _conclude(generation.result(), as_json)


def _prompt_text(prompt: str | None, file: str | None, encoding: str | None) -> str:
    if prompt is not None:
        if file is not None:
            raise click.UsageError("Give the prompt as an argument or with -f, not both.")
        return argument_text("The prompt", prompt)
    if file is None and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("There is no prompt. Give it as an argument, with -f FILE, or on stdin.")
    # The newline that ends a file is its editor's doing, or echo's.
    return read_text("-" if file is None else file, encoding).removesuffix("\n")


def _follow(generation: Generation, as_json: bool) -> None:
    for chunk in generation:
        if chunk.text and not as_json:
            write_text(chunk.text)


def _conclude(completion: Completion, as_json: bool) -> None:
    if as_json:
        write_text(json.dumps(dataclasses.asdict(completion), ensure_ascii=False) + "\n")
        return
    if completion.text and not completion.text.endswith("\n"):
        write_text("\n")
    timings = completion.timings
    speed = f" at {timings.decode_tokens_per_s:,.1f} tokens/s" if timings.decode_tokens_per_s else ""
    prefill = f"{completion.prompt_tokens:,} prompt tokens in {timings.prefill_s * 1e3:,.1f} ms"
    decode = f"{len(completion.token_ids):,} generated{speed}"
    click.echo(f"[{completion.device}: {prefill}, {decode}, ended by {completion.finish_reason}]", err=True)
