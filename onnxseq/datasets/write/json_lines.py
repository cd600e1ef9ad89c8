"""Writing JSON Lines."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.lines import join_objects
from onnxseq.datasets.write.scored import Replay, Scored

# Enough digits to read back the same number. Finding the fewest takes three times as long.
_FLOATS = {2: "%.5g", 4: "%.9g", 8: "%r"}


class JsonLines(NamedTuple):
    gzipped: bool = False

    def encode(self, scored: Scored) -> bytes:
        columns = []
        for name, cells in scored.results.items():
            key = json.dumps(name)
            members = [f"{key}: null"] * len(scored.chunk)
            for row, text in zip(scored.good.tolist(), _texts(cells), strict=True):
                members[row] = f"{key}: {text}"
            columns.append(members)
        added = map(", ".join, zip(*columns, strict=True))
        lines = map(join_objects, scored.chunk.as_objects(), added)
        content = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
        return gzip.compress(content, 1, mtime=0) if self.gzipped else content

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> None:
        for part in parts:
            file.write(part)
            file.flush()


def _texts(cells: Cells) -> list[str]:
    """Each row as JSON."""
    values, fixed = cells.values, cells.values.shape[1:]
    flat, is_float = values.reshape(-1), values.dtype.kind == "f"
    slot = _FLOATS[values.itemsize] if is_float else "%s"
    if values.dtype.kind not in "fiu":
        flat = np.array([json.dumps(value) for value in flat.tolist()], object)
    bounds = (cells.offsets * int(np.prod(fixed))).tolist()
    texts = [
        _template((*shape, *fixed), slot) % tuple(flat[start:stop].tolist())
        for shape, start, stop in zip(cells.shapes.tolist(), bounds, bounds[1:], strict=False)
    ]
    if is_float and not np.isfinite(values).all():
        return [text.replace("nan", "NaN").replace("inf", "Infinity") for text in texts]
    return texts


def _template(shape: tuple[int, ...], slot: str) -> str:
    return f"[{', '.join([_inner_template(shape[1:], slot)] * shape[0])}]" if shape else slot


_inner_template = lru_cache(16)(_template)
