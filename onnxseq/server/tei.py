"""The routes of text-embeddings-inference."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from msgspec import Struct

from onnxseq.errors import InputError
from onnxseq.server.service import NO_TEXTS, Cutting, Input, Service
from onnxseq.text.long_texts import Text
from onnxseq.text.results import SCORES

Inputs = str | list[str | int | list[int]]  # a text, its ids, or a list of either
_ERROR_TYPES = {424: "Backend", 429: "Overloaded", 500: "Backend"}


class _Request(Struct, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"

    @property
    def cutting(self) -> Cutting:
        return Cutting(self.truncate is not False, self.truncation_direction.lower() == "left")


class Embed(_Request):
    inputs: Inputs
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: int | None = None


class Rerank(_Request):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class Predict(_Request):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False


async def embed(service: Service, request: Embed) -> Any:
    options = request.prompt_name, request.normalize, request.dimensions, request.cutting
    return (await service.embed(as_batch(request.inputs), *options))[0]


async def rerank(service: Service, request: Rerank) -> Any:
    pipeline = service.pipeline
    pipeline.expect("classify", "rerank")
    if (labels := len(pipeline.settings.labels)) != 1:
        raise InputError(f"this model has {labels} labels, and so no one score: use /predict")
    pairs = [(request.query, text) for text in request.texts]
    logits = (await service.logits(pairs, pipeline.prompt(None, None), request.cutting))[:, 0]
    scores = (logits if request.raw_scores else SCORES["Sigmoid"](logits)).tolist()
    return [
        {"index": i, "score": scores[i]}
        | ({"text": request.texts[i]} if request.return_text else {})
        for i in np.argsort(-logits, kind="stable").tolist()
    ]


async def predict(service: Service, request: Predict) -> Any:
    """As there, a list of two strings is one pair, and a batch is a list of lists."""
    settings, given = service.pipeline.settings, request.inputs
    is_batch = isinstance(given, list) and all(isinstance(entry, list) for entry in given)
    texts: list[Any] = list(map(_text_or_pair, given if is_batch else [given]))
    if settings.task == "tag":
        if not all(isinstance(text, str) for text in texts):
            raise InputError("a tagger takes no pairs. A batch is [[text], [text], ...]")
        results = await service.tag(texts, request.cutting)
    else:
        service.pipeline.expect("classify", "classify")
        logits = await service.logits(texts, "", request.cutting)
        scores = SCORES["Identity" if request.raw_scores else settings.classify_activation](logits)
        results = [
            [
                {"label": settings.labels[i], "score": row[i]}
                for i in np.argsort(-row, kind="stable")
            ]
            for row in scores
        ]
    return results if is_batch else results[0]


def as_batch(inputs: Any) -> list[Input]:
    if isinstance(inputs, str):
        return [inputs]
    kinds = set(map(type, inputs))
    if int in kinds and kinds != {int}:
        raise InputError("expected a text, its token ids, or a list of either, got a mixture")
    return [inputs] if int in kinds else inputs


def error(status: int, message: str) -> tuple[int, Any]:
    kind = "Empty" if message == NO_TEXTS else _ERROR_TYPES.get(status, "Validation")
    return status, {"error": message, "error_type": kind}


def _text_or_pair(entry: Any) -> Text:
    parts = [entry] if isinstance(entry, str) else entry
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        raise InputError(
            "expected a text, a pair [text, text], or a batch [[text], [text, text], ...]"
        )
    return parts[0] if len(parts) == 1 else tuple(parts)
