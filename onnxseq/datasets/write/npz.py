"""Writing .npz: only the results, and all in memory."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from onnxseq.datasets.write.scored import Records, Replay, Scored
from onnxseq.errors import Error
from onnxseq.files import write_arrays
from onnxseq.model.signature import LENGTHS_SUFFIX


class Npz:
    def encode(self, scored: Scored) -> bytes:
        arrays = {}
        for name, cells in scored.results.items():
            if isinstance(cells, Records):
                if cells.in_lists:
                    raise _varies(name)
                numbers = np.array([list(row.values()) for row in cells.rows], np.float32)
                arrays[name] = numbers.reshape(-1, len(cells.types))
                continue
            values, shapes = cells.values, cells.shapes
            if len(np.unique(shapes[:, 1:], axis=0)) > 1:
                raise _varies(name)
            if shapes.size:
                values = values.reshape(shapes[:, 0].sum(), *shapes[0, 1:], *values.shape[1:])
            arrays[name] = values
            if shapes.shape[1]:
                arrays[name + LENGTHS_SUFFIX] = shapes[:, 0]
        write_arrays(content := io.BytesIO(), arrays)
        return content.getvalue()

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> None:
        chunks, arrays = [dict(np.load(io.BytesIO(part))) for part in parts], {}
        for name in chunks[0]:
            filled = [chunk[name] for chunk in chunks if len(chunk.get(name, ()))]
            try:
                arrays[name] = np.concatenate(filled or [chunks[0][name]])
            except ValueError:
                raise _varies(name) from None
        write_arrays(file, arrays)


def _varies(name: str) -> Error:
    return Error(f"output {name} varies in shape: write Parquet or JSON Lines instead")
