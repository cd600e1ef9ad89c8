"""HTTP: the routes, the key, bodies, hang-ups and errors."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from onnxseq.errors import Error, InputError
from onnxseq.server import openai, tei
from onnxseq.server.limits import BODY_SECONDS, HELD_BODIES, Refusal, Room
from onnxseq.server.service import Service

_HUNG_UP = 499  # as nginx counts it
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ENCODER = msgspec.json.Encoder(enc_hook=lambda array: array.tolist())
_log = logging.getLogger(__name__)

Endpoint = Callable[[Request], Awaitable[Response]]


def application(service: Service, api_key: str | None) -> Starlette:
    bodies = Room(HELD_BODIES * service.limits.body_bytes, "bytes")

    def post(path: str, kind: type, handle: Callable[[Service, Any], Coroutine]) -> Route:
        decoder: Any = msgspec.json.Decoder(kind)

        async def answer(request: Request) -> Any:
            with ExitStack() as held:
                body = await _body(request, service.limits.body_bytes, bodies, held)
                return await _unless_hung_up(request, handle(service, _decoded(decoder, body)))

        return Route(path, guarded(path, answer), methods=["POST"])

    def guarded(route: str, answer: Callable[[Request], Awaitable[Any]]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                _expect_key(request, api_key)
                response = _json(await answer(request))
            except Exception as error:
                response = _failure(request, *_explained(error))
            service.metrics.count(route, response.status_code, time.perf_counter() - start)
            return response

        return endpoint

    async def models(request: Request) -> Any:
        return {"object": "list", "data": [openai.model(service)]}

    async def model(request: Request) -> Any:
        return openai.model(service)

    async def health(request: Request) -> Response:
        return _json({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def unrouted(request: Request, error: Any) -> Response:
        known = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)
        response = _failure(request, error.status_code, f"{error.detail}. The routes are {known}")
        response.headers.update(error.headers or {})
        return response

    routes = [
        post("/v1/embeddings", openai.Embeddings, openai.embeddings),
        post("/embed", tei.Embed, tei.embed),
        post("/rerank", tei.Rerank, tei.rerank),
        post("/predict", tei.Predict, tei.predict),
        Route("/v1/models", guarded("/v1/models", models)),
        Route("/v1/models/{name:path}", guarded("/v1/models", model)),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: unrouted})


def _expect_key(request: Request, api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(401, "expected the header Authorization: Bearer <the server's key>")


async def _body(request: Request, most: int, room: Room, held: ExitStack) -> bytearray:
    """Its bytes count against `room` as they arrive, and until `held` closes."""
    too_large, body = f"expected a body of at most {most:,} bytes", bytearray()
    if int(request.headers.get("content-length", 0)) > most:
        raise Refusal(413, too_large)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "expected a body that is not compressed")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                if len(body) + len(part) > most:
                    raise Refusal(413, too_large)
                if part:
                    held.enter_context(room.taken(len(part)))
                    body += part
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    return body


def _decoded(decoder: Any, body: bytearray) -> Any:
    try:
        return decoder.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except msgspec.ValidationError as error:
        raise InputError(error) from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"expected a body of JSON in UTF-8: {error}") from None


async def _unless_hung_up(request: Request, work: Coroutine) -> Any:
    """After the body, the only message left to receive is that the caller has gone."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    gone.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if gone.done():
            raise ClientDisconnect from None
        raise
    finally:
        gone.cancel()


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, ClientDisconnect):
        return _HUNG_UP, "the caller hung up"
    if isinstance(error, Error):
        return 422 if isinstance(error, InputError) else 424, str(error)
    # Not its message, which may quote a text.
    _log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return 500, f"the server failed, with {type(error).__name__}"


def _failure(request: Request, status: int, message: str) -> Response:
    protocol = openai if request.scope["path"].startswith("/v1/") else tei
    status, content = protocol.error(status, message[:1000])
    return _json(content, status)


def _json(content: Any, status: int = 200) -> Response:
    return Response(_ENCODER.encode(content), status, _HEADERS.get(status), "application/json")
