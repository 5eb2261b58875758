"""The routes, and what guards them: the API key and the limits."""

from __future__ import annotations

import asyncio
import json
import reprlib
import secrets
import time
from dataclasses import dataclass, field
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_SLOTS
from monokernel.runtime.engine import Engine
from monokernel.runtime.server.errors import ApiError, invalid
from monokernel.runtime.server.job import Defaults, Json, Served
from monokernel.runtime.server.metrics import Metrics
from monokernel.runtime.server.protocol import Endpoint, Protocol, Query, encode
from monokernel.runtime.server.protocols import ENDPOINTS
from monokernel.runtime.server.response import GenerationResponse

#: A body this small is parsed in less time than the trip to a thread and back would take.
_SMALL_BYTES = 2 << 10
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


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


class Service:
    """`app` is the ASGI application."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine, self._config = engine, config
        self._served = Served(engine, config.alias or engine.model_name, config.defaults)
        self._metrics = Metrics(engine)
        self._responses: set[GenerationResponse] = set()
        #: Set at the end of a drain.
        self._abandoned = False
        self._model = {
            "id": self._served.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "monokernel",
            "max_model_len": engine.max_context,
        }
        routes = [
            *(Route(api.path, partial(self._read, api), methods=["POST"]) for api in ENDPOINTS),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
        ]
        handlers = dict.fromkeys((MonokernelError, RecursionError, HTTPException, Exception), self._refuse)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def abandon_all(self) -> None:
        self._abandoned = True
        for response in self._responses:
            response.abandon(_shutting_down())

    async def _read(self, api: type[Protocol] | type[Query], request: Request) -> ASGIApp:
        self._authorize(request)
        body = await self._read_body(request)

        def parse() -> Protocol | Query:
            return api(_parse(body), self._served)

        asked = parse() if len(body) <= _SMALL_BYTES else await asyncio.to_thread(parse)
        if isinstance(asked, Protocol):
            return partial(self._respond, asked)
        answer = await asyncio.to_thread(encode, await asked.answer())
        self._metrics.responses.labels(200).inc()
        return Response(answer, media_type="application/json")

    async def _respond(self, protocol: Protocol, scope: Scope, receive: Receive, send: Send) -> None:
        if self._abandoned:
            raise _shutting_down()
        size, limit = protocol.job.size, self._config.max_replies
        if size > limit:
            raise invalid("n", f"This server holds {limit:,} replies at once, not {size:,}. Ask for fewer.")
        if size + sum(response.unfinished for response in self._responses) > limit:
            message = f"The queue is full, at {limit:,} replies. Try again shortly, or raise --max-queue."
            raise ApiError(429, message, code="queue_full")
        response = GenerationResponse(protocol, self._served, self._metrics, self._config.slots)
        self._responses.add(response)
        try:
            await response.run(scope, receive, send)
        finally:
            self._responses.remove(response)
        self._metrics.responses.labels(response.failure.status if response.failure else 200).inc()

    def _authorize(self, request: Request) -> None:
        if (key := self._config.api_key) is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            if not any(secrets.compare_digest(g.strip().encode("latin-1"), key.encode()) for g in given):
                message = "The API key is missing or wrong. Send it as a bearer token, or as `x-api-key`."
                raise ApiError(401, message, code="invalid_api_key")

    async def _read_body(self, request: Request) -> bytearray:
        body, limit = bytearray(), self._config.max_body_bytes
        too_large = ApiError(413, f"The body exceeds {limit:,} bytes. Shorten it, or raise --max-body.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
        except ClientDisconnect:
            raise ApiError(499, "The client has disconnected.") from None
        return body

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        if (name := request.path_params.get("name")) is None:
            return _json({"object": "list", "data": [self._model]})
        if name != self._model["id"]:
            message = f"There is no model {name[:80]!r}. This server has {self._model['id']!r}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return _json(self._model)

    async def _health(self, _request: Request) -> Response:
        if (fault := self._engine.stats().fault) is None:
            return _json({"status": "ok", "device": self._engine.device})
        error = ApiError(503, fault, code="device_fault")
        return _json({"status": "fault", "device": self._engine.device} | error.body, error.status)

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
        self._metrics.responses.labels(refusal.status).inc()
        api = next((api for api in ENDPOINTS if request.url.path.startswith(api.path)), Endpoint)
        return _json(api.error(refusal), refusal.status, headers)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again later.")


def _parse(body: bytearray) -> Json:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise invalid(None, f"The body must be a JSON object, not {reprlib.repr(value)}.")
    return value


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")
