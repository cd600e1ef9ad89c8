"""What every output format does. A worker encodes each chunk, and one writer joins them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.chunks import Chunk

Replay = Callable[[], Iterable[bytes]]


class Records(NamedTuple):
    """For each row a dict or, with `in_lists`, a list of them."""

    rows: list[Any]
    types: dict[str, str]  # of each key's values, as Arrow names them
    in_lists: bool = False


class Scored(NamedTuple):
    chunk: Chunk
    good: np.ndarray  # the rows that have results
    results: Mapping[str, Cells | Records]


class Format(Protocol):
    def encode(self, scored: Scored) -> bytes: ...

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> bytes | None:
        """Once `parts` has run out, `replay` gives them again. Gives the schema, if it has one."""
