"""`monokernel tokenize`."""

from __future__ import annotations

import json

import click

from monokernel.cli._options import encoding_option, model_option, pre_tokenizer_option
from monokernel.cli._text import argument_text, notice_unread_stdin, read_text


@click.command("tokenize")
@click.argument("text", required=False)
@model_option
@click.option("-f", "--file", metavar="FILE", help="Read the text from FILE; - is stdin.")
@encoding_option
@pre_tokenizer_option
def command(
    text: str | None, model: str, file: str | None, encoding: str | None, pre_tokenizer: str | None
) -> None:
    """Print a text's token ids as a JSON list.

    The text is TEXT, or -f FILE, or stdin, with its line ends as they are. No BOS is added and no
    control token is recognised. A vocabulary-only file will do as the model.
    """
    from monokernel.loader.model import load_tokenizer

    if text is None:
        text = read_text("-" if file is None else file, encoding, keep_line_ends=True)
    elif file is not None:
        raise click.UsageError("Give the text as an argument or with -f, not both.")
    notice_unread_stdin("To tokenize it, give no other text.")
    tokenizer = load_tokenizer(model, pre_tokenizer=pre_tokenizer)
    click.echo(json.dumps(tokenizer.encode(argument_text("The text", text))))
