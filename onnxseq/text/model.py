"""`TextModel`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxseq.errors import InputError
from onnxseq.files import PathLike
from onnxseq.text.long_texts import Text
from onnxseq.text.pipeline import Pipeline
from onnxseq.text.results import SCORES, entities, labelled, unit

_AT_A_TIME = 512  # texts, whose tokens are held together


class TextModel:
    """A published model, from texts to results, as its own files say. Threads may share it.

    `source` is a Hugging Face name, a model's folder, or a file from `save`. The first use of a
    name or a folder packs and checks the model, and later ones find it in the cache. `max_tokens`
    replaces the model's own limit, at which longer texts are cut.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        int8: bool = False,
        threads: int | None = None,
        revision: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._pipeline = Pipeline(source, int8, threads, revision, max_tokens)

    def embed(
        self,
        texts: Iterable[str] | str,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """`float32[len(texts), width]`, or one vector for one str. None follows the model.

        `prompt` goes before each text, and `prompt_name` picks one of the model's own.
        `dimensions` keeps the first so many. Only `normalize=True` then scales them to length 1.
        """
        pipeline = self._pipeline
        pipeline.expect("embed", "embed")
        prompt, dimensions = pipeline.prompt(prompt, prompt_name), pipeline.dimensions(dimensions)
        listed = listed_texts(texts)
        vectors = self._stacked(listed, prompt, pipeline.width if not listed else 0)
        if normalize is None and pipeline.settings.normalize:
            vectors = unit(vectors)
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
        return _as_given(texts, unit(vectors) if normalize else vectors)

    def rerank(self, query: str, texts: Iterable[str]) -> np.ndarray:
        """A score for each text, in their order. A model with several labels gives a row."""
        pipeline, settings = self._pipeline, self._pipeline.settings
        pipeline.expect("classify", "rerank")
        if not isinstance(query, str):
            raise InputError(f"expected a query that is a str, got {type(query).__name__}")
        pairs = [(query, text) for text in listed_texts(texts)]
        logits = self._stacked(pairs, pipeline.prompt(None, None), len(settings.labels))
        scores = SCORES[settings.rerank_activation](logits)
        return _as_given(texts, scores[:, 0] if len(settings.labels) == 1 else scores)

    def classify(self, texts: Iterable[str | tuple[str, str]] | str) -> Any:
        """For each text or pair, its best `label`, that `score`, and the `scores` of all."""
        settings = self._pipeline.settings
        self._pipeline.expect("classify", "classify")
        logits = self._stacked(listed_texts(texts, pairs=True), "", len(settings.labels))
        scores = SCORES[settings.classify_activation](logits)
        return _as_given(texts, [labelled(row, settings.labels) for row in scores])

    def tag(self, texts: Iterable[str] | str) -> Any:
        """For each text, its entities: `entity_group`, `score`, `word`, `start` and `end`."""
        pipeline, found = self._pipeline, []
        pipeline.expect("tag", "tag")
        for part in _parts(listed_texts(texts)):
            tokens, words = pipeline.tokenizer.encode_words(part)
            rows = zip(part, words, pipeline.engine.run(tokens.ids, tokens.types), strict=True)
            found += [entities(*row, pipeline.settings, pipeline.tokenizer) for row in rows]
        return _as_given(texts, found)

    def save(self, path: PathLike) -> None:
        """Writes one ONNX file, with the pooling in its graph and the tokenizer in its metadata."""
        from onnxseq.text.building import save

        save(self._pipeline.unchanged_path(), self._pipeline.settings, path)

    def __repr__(self) -> str:
        settings = self._pipeline.settings
        return f"<onnxseq.TextModel to {settings.task} texts of up to {settings.max_tokens} tokens>"

    def _stacked(self, texts: Sequence[Text], prompt: str, width: int) -> np.ndarray:
        """`width` is that of no rows."""
        pipeline, result = self._pipeline, np.empty((0, width), np.float32)
        unpooled = pipeline.unpooled_tokens(prompt)
        for number, part in enumerate(_parts(texts)):
            rows = pipeline.engine.run(*pipeline.encode(part, prompt)[:2], unpooled)
            if not number:
                result = np.empty((len(texts), len(rows[0])), np.float32)
            result[number * _AT_A_TIME :][: len(rows)] = rows
        return result


def pipeline_of(model: TextModel) -> Pipeline:
    return model._pipeline


def listed_texts(texts: Any, pairs: bool = False) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    # A set has no order to give results in, and a table would give the names of its columns.
    is_unclear = isinstance(texts, bytes | Mapping | set | frozenset) or hasattr(texts, "columns")
    if is_unclear or not isinstance(texts, Iterable):
        raise InputError(f"expected a list of texts, got {type(texts).__name__}")
    listed = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
    for index, text in enumerate(listed):
        if pairs and isinstance(text, tuple | list) and len(text) == 2:
            listed[index] = text = tuple(text)
            if isinstance(text[0], str) and isinstance(text[1], str):
                continue
        if not isinstance(text, str):
            wanted = "a str or a pair of them" if pairs else "a str"
            raise InputError(f"text {index}: expected {wanted}, got {type(text).__name__}")
    return listed


def _parts(texts: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (texts[first : first + _AT_A_TIME] for first in range(0, len(texts), _AT_A_TIME))


def _as_given(texts: object, results: Any) -> Any:
    return results[0] if isinstance(texts, str) else results
