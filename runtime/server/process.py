"""Runs the server as this process's one job: the socket, signals and the drain."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
import sys
from contextlib import suppress
from ipaddress import ip_address

import uvicorn

from monokernel import progress
from monokernel.errors import MonokernelError
from monokernel.runtime.engine import Engine
from monokernel.runtime.params import SamplingParams
from monokernel.runtime.server.app import ServerConfig, Service

#: The engine's thread and the event loop each wait this long for the other's turn at the GIL. Python's
#: default, 5 ms, is ten tokens.
_SWITCH_SECONDS = 1e-4
#: Longer than clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    """Call this before loading a model, which takes long to find the port taken."""
    try:
        # asyncio turns Nagle's algorithm off only for sockets that name their protocol, as these do.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as listener:
            return socket.socket(family, kind, protocol, listener.detach())
    except (OSError, UnicodeError) as error:
        raise MonokernelError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None


def serve(engine: Engine, listener: socket.socket, config: ServerConfig) -> None:
    """Return after SIGTERM, once the requests in progress have ended. Call it on the main thread."""
    with suppress(MonokernelError):  # Start the template's process now. A model need not have a template.
        engine.generate([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=0))
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = _Server(Service(engine, config), config.drain_seconds)
    gc.freeze()  # A full collection would stop every stream to walk the modules and the vocabulary.
    # After draining, uvicorn raises the signal again, and the default handler would skip all clean-up.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))

    host, port = listener.getsockname()[:2]
    if config.api_key is None and not ip_address(host).is_loopback:
        progress.notice("Anyone who can reach this address can use the server. Set --api-key to limit that.")
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    progress.notice(f"Serving {engine.model_name} on {engine.device} at {url}/v1")
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, service: Service, drain_seconds: float) -> None:
        config = uvicorn.Config(
            service.app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain_seconds) + 5,  # For clients that do not read.
        )
        super().__init__(config)
        self._service, self._drain_seconds = service, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.abandon_all)
        await super().shutdown(sockets)
