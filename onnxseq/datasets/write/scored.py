"""What every output format does. A worker encodes each chunk, and one writer joins them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.chunks import Chunk

Replay = Callable[[], Iterable[bytes]]


class Scored(NamedTuple):
    chunk: Chunk
    good: np.ndarray  # the rows that have results
    results: dict[str, Cells]


class Format(Protocol):
    def encode(self, scored: Scored) -> bytes: ...

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> None:
        """Once `parts` has run out, `replay` gives them again."""
