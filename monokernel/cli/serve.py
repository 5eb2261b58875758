"""`monokernel serve`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from monokernel.cli._options import engine_arguments, engine_options, use_one_blas_thread
from monokernel.errors import MonokernelError
from monokernel.limits import MAX_SLOTS

F = TypeVar("F", bound=Callable[..., Any])


def _limit(name: str, default: int, low: int, high: int | None, meaning: str) -> Callable[[F], F]:
    return click.option(
        name, type=click.IntRange(low, high), default=default, show_default=True, help=meaning
    )


@click.command("serve")
@engine_options
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@_limit("--port", 8000, 0, 65535, "0 takes any free port.")
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="MONOKERNEL_API_KEY",
    show_envvar=True,
    help="Require this bearer token.",
)
@_limit("--max-batch", MAX_SLOTS, 1, MAX_SLOTS, "Replies that run at once.")
@_limit("--max-queue", 256, 0, None, "Replies that may wait for those; more get 429.")
@_limit("--max-body", 16 << 20, 1, None, "Bytes in a request; more get 413.")
@_limit("--drain", 30, 0, 86_400, "Seconds that SIGTERM leaves for requests to finish.")
def command(
    *, host: str, port: int, api_key: str | None, max_queue: int, max_body: int, drain: int, **options: Any
) -> None:
    """Serve the OpenAI API over HTTP.

    Requests share steps and prefixes. SIGTERM or Ctrl-C lets those in progress finish.
    """
    use_one_blas_thread()
    try:
        from monokernel.runtime.server.app import ServerConfig
        from monokernel.runtime.server.process import listen, serve
    except ModuleNotFoundError as error:
        raise MonokernelError(
            f"The server needs {error.name}. Install the server extra: pip install '.[server]' in a checkout."
        ) from None
    from monokernel.runtime.engine import Engine

    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]
    ):
        raise click.UsageError(
            "The API key travels in a header, so it must be ASCII, with no spaces, and not empty."
        )
    options = engine_arguments(**options)
    config = ServerConfig(api_key, max_body, options["max_batch"] + max_queue, drain, options["max_batch"])
    with listen(host, port) as listener, Engine(**options) as engine:
        serve(engine, listener, config)
