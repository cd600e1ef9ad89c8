"""One batch from a file, for the commands that take sample inputs."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.roles import DATA, roles_for_rows
from onnxseq.batching import batches
from onnxseq.batching.cells import Faults
from onnxseq.datasets.columns import bind_columns
from onnxseq.datasets.one_batch import from_arrays, is_npz, read_npz
from onnxseq.datasets.places import locate, shown
from onnxseq.datasets.read.sources import find_sources, read_chunks
from onnxseq.errors import Error, InputError
from onnxseq.model.signature import Signature, leaves
from onnxseq.runtime.feeds import Feeds


def read_sample(
    path: str, model: onnx.ModelProto, signature: Signature, most: int
) -> dict[str, Any]:
    """By input name: an .npz file, or the first rows of a data set."""
    if is_npz(path):
        return read_npz(path, signature)
    feeds = _first_rows(path, model, most)
    return {port.name: from_arrays(port, feeds) for port in leaves(signature.inputs)}


def _first_rows(path: str, model: onnx.ModelProto, most: int) -> Feeds:
    with closing(read_chunks(find_sources([locate(path)], False, lambda note: None))) as chunks:
        chunk = next(filter(len, chunks), None)
    if chunk is None:
        raise Error(f"{shown(path)} has no rows")
    chunk = chunk[:most]

    def refuse(column: str | None, faults: Faults) -> None:
        if faults:
            row = min(faults)
            raise InputError(str(chunk.bad_row(row, column, faults[row])))

    refuse(None, chunk.unreadable())
    inputs, _ = bind_columns(model, roles_for_rows(model), chunk, {}, False)
    only_one = sum(x.kind == DATA for x in inputs) == 1
    columns = {}
    for x in inputs:
        if x.is_given:
            faults: Faults = {}
            columns[x.name] = chunk.cells(x.name, only_one, x.shape, x.dtype, faults)
            refuse(x.name, faults)
    rows = np.arange(len(chunk) if all(x.takes_batches for x in inputs) else 1)
    pad = any(x.marks_our_padding for x in inputs) and all(None not in x.shape[1:] for x in inputs)
    if not pad:  # Then only rows of one shape fit in a batch.
        rows = max(batches.split(inputs, columns, rows, batches.SAME_SHAPE, 2**62), key=len)
    return batches.build(inputs, columns, rows, pad).feeds
