"""Running one batch that came whole, as an .npz file does."""

from __future__ import annotations

import sys
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.lines import Lines
from onnxseq.datasets.read.text_files import ZIP
from onnxseq.datasets.write.formats import format_for
from onnxseq.datasets.write.npz import Npz
from onnxseq.datasets.write.scored import Scored
from onnxseq.errors import Error
from onnxseq.files import atomic_write, read_arrays, write_arrays
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.ragged import Ragged
from onnxseq.runtime.feeds import flatten
from onnxseq.runtime.runner import Runner


def is_npz(path: str) -> bool:
    if path.lower().endswith(".npz"):
        return True
    try:
        if not Path(path).is_file():  # A pipe is left unread.
            return False
        with Path(path).open("rb") as file:
            if file.read(4) != ZIP:
                return False
            return any(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_npz(path: str, signature: Signature) -> dict[str, Any]:
    """One batch, by input name. A ragged input `x` is the arrays `x` and `x_lengths`."""
    arrays = read_arrays(path)
    names = [port.name for port in signature.input_tensors]
    if list(arrays) == [f"arr_{i}" for i in range(len(names))]:  # As np.savez names them.
        arrays = dict(zip(names, arrays.values(), strict=True))
    if missing := [name for name in names if name not in arrays]:
        raise Error(f"{path} lacks {', '.join(missing)}. It has: {', '.join(arrays) or 'nothing'}")
    return {port.name: from_arrays(port, arrays) for port in leaves(signature.inputs)}


def from_arrays(port: Port, arrays: dict[str, np.ndarray]) -> Any:
    if not port.ragged:
        return arrays[port.name]
    lengths = arrays[port.lengths]
    if lengths.dtype.kind == "f" and (np.abs(lengths) < 2**53).all() and not (lengths % 1).any():
        lengths = lengths.astype(np.int64)
    return Ragged(arrays[port.name], lengths)


def run_one_batch(runner: Runner, inputs: Mapping[str, Any], output: str | None) -> int:
    """Gives the rows: one for each sequence of a ragged batch, or else one in all."""
    signature, form = runner.signature, format_for(output)
    ports = list(leaves(signature.outputs))
    if odd := [port.name for port in ports if port.dtype is None]:
        raise Error(f"output {odd[0]} is not a tensor, so no file can hold it")
    names = [name for port in ports for name in port.names]
    feeds = flatten(signature, (), inputs)
    results = dict(zip(names, map(np.asarray, runner.run(names, feeds)), strict=True))
    counts = {len(feeds[port.lengths]) for port in leaves(signature.inputs) if port.ragged}
    sizes = {results[port.names[-1]].shape[:1] for port in ports}
    by_sequence = len(counts) == 1 and sizes == {tuple(counts)} and not signature.mixes_batch
    rows = counts.pop() if by_sequence else 1
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        if isinstance(form, Npz):
            write_arrays(file, results)
            return rows
        if by_sequence:
            columns = {port.name: _by_sequence(port, results) for port in ports}
        else:
            columns = {name: Cells.stacked(y[np.newaxis]) for name, y in results.items()}
        no_columns = Lines("", ["{}"] * rows, list(range(rows)))
        form.write(file, [form.encode(Scored(no_columns, np.arange(rows), columns))], tuple)
    return rows


def _by_sequence(port: Port, results: Mapping[str, np.ndarray]) -> Cells:
    values = results[port.name]
    return Cells.ragged(values, results[port.lengths]) if port.ragged else Cells.stacked(values)
