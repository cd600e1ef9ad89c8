"""OpenAI's embeddings API."""

from __future__ import annotations

import time
from base64 import b64encode
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from onnxseq.server.service import Cutting, Service
from onnxseq.server.tei import Inputs, as_batch

_STARTED = int(time.time())


class Embeddings(Struct):
    """The server has one model, so any `model` will do."""

    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


async def embeddings(service: Service, request: Embeddings) -> Any:
    def spelled(vector: np.ndarray) -> object:
        is_base64 = request.encoding_format == "base64"
        return b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector

    inputs = as_batch(request.input)
    vectors, tokens = await service.embed(inputs, None, True, request.dimensions, Cutting())
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": spelled(vector)}
            for index, vector in enumerate(vectors)
        ],
        "model": service.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def model(service: Service) -> Any:
    return {"id": service.name, "object": "model", "created": _STARTED, "owned_by": "onnxseq"}


def error(status: int, message: str) -> tuple[int, Any]:
    status = {422: 400, 424: 500}.get(status, status)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
