"""`monokernel generate`."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

import click

from monokernel.cli._options import encoding_option
from monokernel.cli._reply import ctrl_c_cancels, report, stream
from monokernel.cli._reply_options import ReplyOptions, check_one_reads_stdin, reply_options
from monokernel.cli._text import argument_text, notice_unread_stdin, read_text, write_text
from monokernel.phases import spent_on

_TEMPLATE_OPTIONS = ("system", "think", "reasoning_effort", "chat_template", "chat_template_file")


@click.command("generate")
@click.argument("prompt", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from FILE; - is stdin.")
@encoding_option
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@reply_options
@click.option(
    "--prediction", metavar="FILE", help="Text that the reply will probably resemble, to draft from."
)
@click.option("--json", "as_json", is_flag=True, help="Print the finished Completion as one JSON object.")
@click.option(
    "--logprobs", type=int, metavar="N", help="With --json: each token's log-probability, and the top N."
)
def command(
    *,
    prompt: str | None,
    file: str | None,
    encoding: str | None,
    raw: bool,
    prediction: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Stream a reply to a prompt.

    The prompt is PROMPT, or -f FILE, or stdin. With both, PROMPT follows the file after a blank line. It is
    taken literally: backslashes and the spellings of control tokens stay text.
    """
    if raw and any(given[name] is not None for name in _TEMPLATE_OPTIONS):
        raise click.UsageError(
            "--raw skips the chat template, so --system, --think and a template cannot act."
        )
    if given["logprobs"] is not None and not as_json:
        raise click.UsageError("--logprobs needs --json, which prints them.")
    if prompt is None and file is None:
        if sys.stdin and sys.stdin.isatty():
            raise click.UsageError("There is no prompt. Give it as an argument, with -f FILE, or on stdin.")
        file = "-"
    files = {"The prompt": file, "--prediction": prediction}
    check_one_reads_stdin(given, *(name for name, path in files.items() if path == "-"))
    options = ReplyOptions.of(**given)
    text = _prompt_text(prompt, file, encoding)
    if not text and not raw:
        raise click.UsageError("The prompt is empty. Give it as an argument, with -f FILE, or on stdin.")
    predicted = None if prediction is None else read_text(prediction, encoding)
    notice_unread_stdin(
        "To send it with PROMPT, add -f -." if file is None else "To send both, pipe both to -f -."
    )
    messages = [{"role": "user", "content": text}]
    if options.system is not None:
        messages.insert(0, {"role": "system", "content": options.system})

    with options.open_engine(templated=not raw) as engine:
        generation = engine.generate(
            text if raw else messages, options.params, think=options.think, prediction=predicted
        )
        spent_on("prompt")
        with ctrl_c_cancels(generation):
            completion = generation.result() if as_json else stream(generation)
    if as_json:
        write_text(json.dumps(dataclasses.asdict(completion), ensure_ascii=False) + "\n")
    else:
        report(completion)
    if completion.finish_reason == "cancelled":
        raise KeyboardInterrupt


def _prompt_text(prompt: str | None, file: str | None, encoding: str | None) -> str:
    # The newline that ends a file is its editor's doing, or echo's.
    read = None if file is None else read_text(file, encoding).removesuffix("\n")
    return "\n\n".join(filter(None, (read, prompt and argument_text("The prompt", prompt))))
