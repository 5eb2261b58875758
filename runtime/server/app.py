"""The routes, and what guards them: the API key and the limits."""

from __future__ import annotations

import asyncio
import secrets
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_SLOTS
from monokernel.runtime.engine import Engine
from monokernel.runtime.server import uploads
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.health import Health
from monokernel.runtime.server.job import Defaults, Served
from monokernel.runtime.server.log import log_refusal
from monokernel.runtime.server.metrics import Metrics
from monokernel.runtime.server.protocol import Endpoint, Protocol, Query, encode
from monokernel.runtime.server.protocols import ENDPOINTS
from monokernel.runtime.server.response import GenerationResponse, send_json

#: A body this small is parsed in less time than the trip to a thread and back would take.
_SMALL_BYTES = 2 << 10
#: Larger bodies are parsed one at a time, which leaves threads for other requests.
_LARGE_BYTES = 256 << 10
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


@dataclass(frozen=True, slots=True)
class ServerConfig:
    api_key: str | None = None
    max_body_bytes: int = 16 << 20
    #: Unfinished replies, running or waiting, past which a request gets 429.
    max_replies: int = 16 + 256
    #: How long a shutdown waits for those.
    drain_seconds: float = 30
    #: The engine's `max_batch`.
    slots: int = MAX_SLOTS
    #: The model's name in responses, if not the engine's.
    alias: str | None = None
    defaults: Defaults = field(default_factory=Defaults)
    #: The origins of the web pages that a browser may let call the server.
    cors_origins: tuple[str, ...] = ()


class Service:
    """`app` is the ASGI application."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._config = config
        self._served = Served(engine, config.alias or engine.model_name, config.defaults)
        self._metrics = Metrics(engine)
        self.health = Health(engine)
        self._uploads = uploads.Uploads(config.max_body_bytes)
        self._large_body, self._large_query = asyncio.Lock(), asyncio.Lock()
        self._responses: set[GenerationResponse] = set()
        self._abandoned: ApiError | None = None
        self._model = {
            "id": self._served.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "monokernel",
            "max_model_len": engine.max_context,
        }
        routes = [
            *(Route(api.path, _Post(self, api), methods=["POST"]) for api in ENDPOINTS),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
        ]
        handlers = dict.fromkeys((MonokernelError, RecursionError, HTTPException, Exception), self._refuse)
        self.app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
        if config.cors_origins:
            self.app = CORSMiddleware(
                self.app,
                allow_origins=config.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["retry-after"],
            )

    def abandon_all(self, why: ApiError) -> None:
        """Fail the requests in progress, and any that follow."""
        self._abandoned = why
        self._uploads.abandon_all(why)
        for response in self._responses:
            response.abandon(why)

    async def post(self, api: type[Protocol] | type[Query], request: Request, send: Send) -> None:
        self._authorize(request)
        with self._uploads.share() as share:
            asked = await self._read(api, request, share)
            if isinstance(asked, Protocol):
                return await self._respond(asked, request, send)
            async with self._large_query if share.size else nullcontext():
                if self._abandoned:
                    raise self._abandoned.copy()
                answer = await asyncio.to_thread(encode, await asked.answer())
            self._record(request, None)
            await send_json(answer, send)

    async def _read(
        self, api: type[Protocol] | type[Query], request: Request, share: uploads.Share
    ) -> Protocol | Query:
        body = await self._uploads.read(request, share)

        def parse() -> Protocol | Query:
            return api(uploads.parse(body), self._served)

        if len(body) <= _SMALL_BYTES:
            return parse()
        async with self._large_body if len(body) > _LARGE_BYTES else nullcontext():
            await self._uploads.weigh(body, share)
            return await asyncio.to_thread(parse)

    async def _respond(self, protocol: Protocol, request: Request, send: Send) -> None:
        if self._abandoned:
            raise self._abandoned.copy()
        size, limit = protocol.job.size, self._config.max_replies
        if size > limit:
            raise invalid("n", f"This server holds {limit:,} replies at once, not {size:,}. Ask for fewer.")
        if size + sum(response.unfinished for response in self._responses) > limit:
            message = f"The queue is full, at {limit:,} replies. Try again shortly, or raise --max-queue."
            raise ApiError(429, message, code="queue_full")
        response = GenerationResponse(protocol, self._served, self._metrics, self._config.slots)
        self._responses.add(response)
        try:
            await response.run(request.receive, send)
        finally:
            self._responses.remove(response)
        self._record(request, response.failure)

    def _record(self, request: Request, failure: ApiError | None) -> None:
        self._metrics.responses.labels(failure.status if failure else 200).inc()
        if failure and failure.status != 499:
            self.health.check()
            log_refusal(request, failure)

    def _authorize(self, request: Request) -> None:
        if (key := self._config.api_key) is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            if not any(secrets.compare_digest(g.strip().encode("latin-1"), key.encode()) for g in given):
                message = "The API key is missing or wrong. Send it as a bearer token, or as `x-api-key`."
                raise ApiError(401, message, code="invalid_api_key")

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        if (name := request.path_params.get("name")) is None:
            return _json({"object": "list", "data": [self._model]})
        if name != self._model["id"]:
            message = f"There is no model {name[:80]!r}. This server has {self._model['id']!r}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return _json(self._model)

    async def _health(self, _request: Request) -> Response:
        return _json(*self.health.report())

    async def _scrape(self, request: Request) -> Response:
        self._authorize(request)
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, MonokernelError | RecursionError):
            refusal = ApiError.of(error)
            headers = _ERROR_HEADERS.get(refusal.status, {})
        elif isinstance(error, HTTPException):
            paths = " or ".join(api.path for api in ENDPOINTS)
            hint = f"POST to {paths}, or GET /v1/models, /health or /metrics."
            refusal = ApiError(error.status_code, f"There is no {request.method} {request.url.path}. {hint}")
            headers = dict(error.headers or {})
        else:
            refusal, headers = ApiError(500, "The server failed. Its log has the traceback."), {}
        self._record(request, refusal)
        api = next((api for api in ENDPOINTS if request.url.path.startswith(api.path)), Endpoint)
        return _json(api.error(refusal), refusal.status, headers)


@dataclass(frozen=True, slots=True)
class _Post:
    """The ASGI application of one route."""

    service: Service
    api: type[Protocol] | type[Query]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.post(self.api, Request(scope, receive), send)


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")
