"""What a request may ask of the model, whichever protocol it came by."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnxseq.errors import Error, InputError
from onnxseq.server.limits import Limits, Refusal, Room
from onnxseq.server.metrics import Metrics
from onnxseq.server.scheduler import Row, Scheduler
from onnxseq.text.long_texts import Text
from onnxseq.text.pipeline import Pipeline
from onnxseq.text.results import entities, unit

Input = Text | list[int]
NO_TEXTS = "expected at least one text, got none"
_QUICK_CHARACTERS = 1024  # They take less time to tokenise than a thread takes to wake.
_AT_A_TIME = 64  # texts. Between two such parts, other requests get their turn.
_T = TypeVar("_T")


class Cutting(NamedTuple):
    is_allowed: bool = True
    keeps_end: bool = False


class Service:
    def __init__(self, pipeline: Pipeline, name: str, limits: Limits) -> None:
        self.pipeline, self.name, self.limits = pipeline, name, limits
        self._queue = Room(limits.queue, "texts")
        self.metrics = Metrics(lambda: self._queue.used)
        on_batch = self.metrics.batch_tokens.observe
        self._scheduler = Scheduler(pipeline.engine.run, limits.batch_tokens, on_batch)
        self._tokenising = ThreadPoolExecutor(2, "onnxseq-tokenizer")

    async def embed(
        self,
        inputs: Sequence[Input],
        prompt_name: str | None,
        normalize: bool,
        dimensions: int | None,
        cutting: Cutting,
    ) -> tuple[np.ndarray, int]:
        """The vectors, and how many tokens they took."""
        pipeline = self.pipeline
        pipeline.expect("embed", "embed")
        prompt, dimensions = pipeline.prompt(None, prompt_name), pipeline.dimensions(dimensions)
        if any(isinstance(entry, list) for entry in inputs):
            if prompt_name is not None or not all(isinstance(entry, list) for entry in inputs):
                raise InputError("token ids are used as they are, with no prompt and no texts")
            prompt = ""
        prepare = partial(self._rows, prompt=prompt, cutting=cutting)
        rows, vectors = await self._computed(inputs, prepare, pipeline.unpooled_tokens(prompt))
        kept = _finite(np.array(vectors))[:, :dimensions]
        return unit(kept) if normalize else kept, sum(len(ids) for ids, _ in rows)

    async def logits(self, texts: Sequence[Text], prompt: str, cutting: Cutting) -> np.ndarray:
        _, logits = await self._computed(texts, partial(self._rows, prompt=prompt, cutting=cutting))
        return _finite(np.array(logits))

    async def tag(self, texts: Sequence[str], cutting: Cutting) -> list[list[dict[str, Any]]]:
        tokenizer, settings, words = self.pipeline.tokenizer, self.pipeline.settings, []
        if cutting.keeps_end:
            raise InputError("a tagger cuts texts on the right only")

        def prepare(part: Sequence[str]) -> list[Row]:
            tokens, own = tokenizer.encode_words(part)
            self._expect_whole(tokens.cut, cutting)
            words.extend(own)
            return list(zip(tokens.ids, tokens.types, strict=True))

        def grouped(part: Sequence[Any]) -> list[Any]:
            return [entities(text, own, _finite(y), settings, tokenizer) for text, own, y in part]

        _, logits = await self._computed(texts, prepare)
        return await self._in_parts(grouped, list(zip(texts, words, logits, strict=True)), texts)

    async def _computed(
        self, inputs: Sequence[Any], prepare: Callable[[Any], list[Row]], unpooled: int = 0
    ) -> tuple[list[Row], list[np.ndarray]]:
        if not inputs:
            raise Refusal(400, NO_TEXTS)
        if len(inputs) > (most := min(self.limits.texts, self.limits.queue)):
            raise Refusal(413, f"expected at most {most:,} texts in a request, got {len(inputs):,}")
        with self._queue.taken(len(inputs)):
            rows = await self._in_parts(prepare, inputs, inputs)
            return rows, await self._scheduler.submit(rows, unpooled)

    async def _in_parts(
        self, work: Callable[[Any], list[_T]], items: Sequence[Any], texts: Sequence[Input]
    ) -> list[_T]:
        """Off the event loop, unless the `texts` that the items stand for are few and short."""
        if len(items) <= _AT_A_TIME and sum(map(_size, texts)) <= _QUICK_CHARACTERS:
            return work(items)
        loop, done = asyncio.get_running_loop(), []
        for first in range(0, len(items), _AT_A_TIME):
            done += await loop.run_in_executor(
                self._tokenising, work, items[first : first + _AT_A_TIME]
            )
        return done

    def _rows(self, inputs: Sequence[Any], prompt: str, cutting: Cutting) -> list[Row]:
        if isinstance(inputs[0], list):
            return list(map(self._row_of_ids, inputs))
        tokens = self.pipeline.encode(inputs, prompt, cutting.keeps_end)
        self._expect_whole(tokens.cut, cutting)
        return list(zip(tokens.ids, tokens.types, strict=True))

    def _row_of_ids(self, ids: list[int]) -> Row:
        most, limit = self.pipeline.settings.max_tokens, self.pipeline.settings.vocabulary
        if not 0 < len(ids) <= most:
            raise InputError(f"expected from 1 to {most:,} token ids, got {len(ids):,}")
        if min(ids) < 0 or max(ids) >= limit:
            raise InputError(
                f"expected ids of this model's tokenizer, from 0 to {limit - 1:,}. A client that "
                "tokenises for OpenAI's models has to send text"
            )
        return np.array(ids, np.int64), np.zeros(len(ids), np.int64)

    def _expect_whole(self, cut: int, cutting: Cutting) -> None:
        if cut and not cutting.is_allowed:
            most = self.pipeline.settings.max_tokens
            raise InputError(f"a text has more than {most:,} tokens, and `truncate` is false")


def _size(entry: Input) -> int:
    return sum(map(len, entry)) if isinstance(entry, tuple) else len(entry)


def _finite(result: np.ndarray) -> np.ndarray:
    if not np.isfinite(result).all():
        raise Error("the model gave a result that is not finite")
    return result
