"""Writing JSON Lines."""

from __future__ import annotations

import gzip
import io
import json
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.write.scored import Records, Replay, Scored

# Enough digits to read back the same number. Finding the fewest takes three times as long.
_FLOATS = {2: "%.5g", 4: "%.9g", 8: "%r"}
_AT_A_TIME = 2**16  # numbers


class JsonLines(NamedTuple):
    gzipped: bool = False

    def encode(self, scored: Scored) -> bytes:
        columns = {json.dumps(name): _rows(cells) for name, cells in scored.results.items()}
        good, lines = set(scored.good.tolist()), io.BytesIO()
        for row, own in enumerate(scored.chunk.as_objects()):
            start = own[:-1].rstrip()
            lines.write(start.encode(errors="backslashreplace"))
            for index, (key, rows) in enumerate(columns.items()):
                lines.write(f"{', ' if index or start != '{' else ''}{key}: ".encode())
                for piece in next(rows) if row in good else ["null"]:
                    lines.write(piece.encode(errors="backslashreplace"))
            lines.write(b"}\n")
        content = lines.getvalue()
        return gzip.compress(content, 1, mtime=0) if self.gzipped else content

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> None:
        for part in parts:
            file.write(part)
            file.flush()


def _rows(cells: Cells | Records) -> Iterator[Iterable[str]]:
    """Each row as JSON, in pieces."""
    if isinstance(cells, Records):
        yield from ([json.dumps(row, ensure_ascii=False)] for row in cells.rows)
        return
    values, fixed = cells.values, cells.values.shape[1:]
    flat, is_float = values.reshape(-1), values.dtype.kind == "f"
    slot = _FLOATS[values.itemsize] if is_float else "%s"
    if values.dtype.kind not in "fiu":
        flat = np.array([json.dumps(value) for value in flat.tolist()], object)
    has_specials = is_float and not np.isfinite(values).all()
    bounds = (cells.offsets * math.prod(fixed)).tolist()
    for shape, start, stop in zip(cells.shapes.tolist(), bounds, bounds[1:], strict=False):
        pieces = _pieces(flat[start:stop], (*shape, *fixed), slot)
        yield map(_respelled, pieces) if has_specials else pieces


def _pieces(flat: np.ndarray, shape: tuple[int, ...], slot: str) -> Iterator[str]:
    """As Python objects, numbers take ten times their memory, so a huge row goes in blocks."""
    if len(flat) <= _AT_A_TIME:
        yield _template(shape, slot) % tuple(flat.tolist())
        return
    entries = flat.reshape(shape[0], -1)
    count = _AT_A_TIME // entries.shape[1]
    for first in range(0, len(entries), count or 1):
        yield ", " if first else "["
        if count:
            block = entries[first : first + count]
            yield from (t[1:-1] for t in _pieces(block.ravel(), (len(block), *shape[1:]), slot))
        else:
            yield from _pieces(entries[first], shape[1:], slot)
    yield "]"


def _respelled(text: str) -> str:
    return text.replace("nan", "NaN").replace("inf", "Infinity")


def _template(shape: tuple[int, ...], slot: str) -> str:
    return f"[{', '.join([_inner_template(shape[1:], slot)] * shape[0])}]" if shape else slot


_inner_template = lru_cache(16)(_template)
