"""A text model's file, loaded: rows of token ids in, a result for each out."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from onnxseq.errors import Error
from onnxseq.ragged import Ragged
from onnxseq.runtime.backends import native
from onnxseq.runtime.backends.options import new_options, return_freed_memory
from onnxseq.text.settings import (
    EMBEDDING,
    IDS,
    LOGITS,
    MASK,
    PROMPT_TOKENS,
    TOKENIZER_KEY,
    TYPES,
    UNNORMALIZED,
    Settings,
)

BATCH_TOKENS = 1024
# Only the ids and the pooling see padding, and for them it costs a hundredth of a token.
_MOST_PADDED = 4


class Engine:
    def __init__(self, path: Path, threads: int | None) -> None:
        options = new_options(threads)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The caller is next.
        if native.is_built():
            native.register(options)
        try:
            self._session = onnxruntime.InferenceSession(
                path, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise _translated(error, f"onnxruntime cannot load {path}") from error
        return_freed_memory()
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.settings = settings = Settings.of(metadata, path)
        self.tokenizer: str = metadata[TOKENIZER_KEY]
        self._takes_types = any(x.name == TYPES for x in self._session.get_inputs())
        vector = UNNORMALIZED if settings.normalize else EMBEDDING
        self._output = vector if settings.task == "embed" else LOGITS

    def run(self, ids: Ragged, types: Ragged, prompt_tokens: int = 0) -> list[np.ndarray]:
        """Vectors before they are normalised, or logits, which a tagger has for each token."""
        found: dict[int, np.ndarray] = {}
        lengths = ids.lengths.tolist()
        for rows in _batches(lengths, self.settings.runs_alone):
            steps = max(lengths[rows[-1]], 1)
            mask = np.arange(steps) < ids.lengths[rows, np.newaxis]
            feeds = {
                IDS: _padded(ids, rows, mask, self.settings.pad_id),
                MASK: mask.astype(np.int64),
            }
            if self._takes_types:
                feeds[TYPES] = _padded(types, rows, mask, 0)
            if prompt_tokens:
                feeds[PROMPT_TOKENS] = np.array(prompt_tokens, np.int64)
            try:
                [result] = self._session.run([self._output], feeds)
            except Exception as error:
                raise _translated(error, "the model failed") from error
            for row, y in zip(rows, result, strict=True):
                found[row] = y[: lengths[row]] if self.settings.task == "tag" else y
        return [found[row] for row in range(len(lengths))]


def _batches(lengths: list[int], alone: bool) -> Iterator[list[int]]:
    """Rows in the order of their lengths."""
    batch: list[int] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_wide = (len(batch) + 1) * lengths[row] > _MOST_PADDED * BATCH_TOKENS
        if batch and (alone or is_wide or tokens >= BATCH_TOKENS):
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        tokens += lengths[row]
    if batch:
        yield batch


def _padded(values: Ragged, rows: list[int], mask: np.ndarray, fill: int) -> np.ndarray:
    padded = np.full(mask.shape, fill, np.int64)
    padded[mask] = np.concatenate([values[row] for row in rows])
    return padded


def _translated(error: Exception, context: str) -> Error:
    from onnxseq.runtime.backends.onnxruntime import translate

    return translate(error, context)
