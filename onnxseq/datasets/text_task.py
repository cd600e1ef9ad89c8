"""What a text model's rows get: the results of `embed`, `rerank`, `classify` or `tag`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.options import Settings
from onnxseq.datasets.write.scored import Records
from onnxseq.errors import Error
from onnxseq.text import results
from onnxseq.text.long_texts import Text
from onnxseq.text.pipeline import Pipeline
from onnxseq.text.settings import EMBEDDING, LOGITS, PROMPT_TOKENS, SCORES, UNNORMALIZED
from onnxseq.text.settings import Settings as ModelSettings
from onnxseq.text.tokenizer import Tokenizer

LABEL, SCORE, ENTITIES = "label", "score", "entities"
_RESULTS = {
    "embed": [EMBEDDING],
    "rerank": [SCORE],
    "classify": [LABEL, SCORE, SCORES],
    "tag": [ENTITIES],
    "tag ids": [SCORES],
}
_ENTITY = {
    "entity_group": "string",
    "score": "float32",
    "word": "string",
    "start": "int64",
    "end": "int64",
}
_SPANS_AT_A_TIME = 256  # texts


@dataclass(frozen=True)
class TextTask:
    settings: ModelSettings
    tokenizer: Tokenizer
    verb: str
    width: int  # of what the graph gives for a text or, from a tagger, for a token
    prompt: str = ""
    unpooled_tokens: int = 0
    dimensions: int | None = None
    normalize: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline, job: Settings) -> TextTask:
        own, tokenizer = pipeline.settings, pipeline.tokenizer
        if own.task != "embed":
            if flag := job.flag_among("normalize", "prompt", "prompt_name", "dimensions"):
                raise Error(f"{flag} needs a model that embeds, and this one is to {own.task}")
            return cls(own, tokenizer, own.task, len(own.labels))
        prompt = pipeline.prompt(job.prompt, job.prompt_name)
        options = pipeline.unpooled_tokens(prompt), pipeline.dimensions(job.dimensions)
        return cls(own, tokenizer, own.task, pipeline.width, prompt, *options, job.normalize)

    def for_rows(self, texts: int) -> TextTask:
        """Each row has that many texts, or for 0 the ids."""
        task = self if texts else replace(self, prompt="", unpooled_tokens=0)
        if self.verb == "classify" and self.width == 1 and texts != 1:
            return replace(task, verb="rerank", prompt=self.settings.default_prompt or "")
        return replace(task, verb="tag ids") if self.verb == "tag" and not texts else task

    @property
    def output(self) -> str:
        """The one of the graph's that the results are made from."""
        if self.verb == "embed":
            return UNNORMALIZED if self.settings.normalize else EMBEDDING
        return SCORES if self.verb == "tag ids" else LOGITS

    @property
    def names(self) -> list[str]:
        return _RESULTS[self.verb]

    @property
    def feeds(self) -> dict[str, np.ndarray]:
        """Those that are the same for every batch."""
        count = self.unpooled_tokens
        return {PROMPT_TOKENS: np.array(count, np.int64)} if count else {}

    def results(self, output: Cells, texts: Sequence[Text]) -> dict[str, Cells | Records]:
        own = self.settings
        if self.verb == "tag ids":
            return {SCORES: output}
        rows = output.values.reshape(-1, self.width)
        if self.verb == "embed":
            return {EMBEDDING: Cells.stacked(self._vectors(rows))}
        if self.verb == "rerank":
            return {SCORE: Cells.stacked(results.SCORES[own.rerank_activation](rows)[:, 0])}
        if self.verb == "tag":
            logits = np.split(rows, np.cumsum(output.shapes[:, 0])[:-1])
            return {ENTITIES: Records(list(self._entities(logits, texts)), _ENTITY, in_lists=True)}
        scores = results.SCORES[own.classify_activation](rows)
        by_label = [dict(zip(own.labels, row, strict=True)) for row in scores.tolist()]
        return {
            LABEL: Cells.stacked(np.array(own.labels, object)[scores.argmax(1)]),
            SCORE: Cells.stacked(scores.max(1)),
            SCORES: Records(by_label, dict.fromkeys(own.labels, "float32")),
        }

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        if self.normalize:
            return results.unit(rows[:, : self.dimensions])
        return (results.unit(rows) if self.settings.normalize else rows)[:, : self.dimensions]

    def _entities(self, logits: list[np.ndarray], texts: Sequence[Any]) -> Iterator[Any]:
        """Tokenising again costs little beside the model, and a chunk's spans much memory."""
        for first in range(0, len(texts), _SPANS_AT_A_TIME):
            some = texts[first : first + _SPANS_AT_A_TIME]
            for row in zip(
                some, self.tokenizer.encode_words(some)[1], logits[first:], strict=False
            ):
                yield results.entities(*row, self.settings, self.tokenizer)
