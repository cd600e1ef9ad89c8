"""What the numpy references share: a ragged batch as a plain list."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxseq.graph.checks import ADD_UP, NOT_NEGATIVE
from onnxseq.graph.definition import Operator


def counts(layer: Operator, lengths: np.ndarray) -> list[int]:
    layer.expect(lengths.ndim == 1, "int64 lengths of rank 1")
    layer.expect((lengths >= 0).all(), NOT_NEGATIVE)
    return lengths.tolist()


def split(layer: Operator, x: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    sizes = counts(layer, lengths)
    layer.expect(x.ndim > 0 and sum(sizes) == len(x), ADD_UP)
    return np.split(x, np.cumsum(sizes))[:-1] if sizes else []


def join(sequences: Sequence[np.ndarray], like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values and lengths. `like` gives the type and step shape, even to an empty batch."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    return np.concatenate([like[:0], *sequences], dtype=like.dtype), lengths
