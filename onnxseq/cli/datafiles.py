"""Reading one batch of a model's inputs from a file."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxseq.datasets.sample import first_rows
from onnxseq.errors import Error
from onnxseq.files import read_arrays
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.ragged import Ragged


def read_sample(
    path: str, model: onnx.ModelProto, signature: Signature, most: int
) -> dict[str, Any]:
    """By input name: an .npz file, or the first rows of a data set."""
    if is_npz(path):
        return read_npz(path, signature)
    feeds = first_rows(path, model, most)
    return {port.name: _from_arrays(port, feeds) for port in leaves(signature.inputs)}


def is_npz(path: str) -> bool:
    if path.lower().endswith(".npz"):
        return True
    try:  # A pipe is left unread.
        with Path(path).open("rb") if Path(path).is_file() else io.BytesIO() as file:
            return file.read(4) == b"PK\x03\x04"
    except OSError:
        return False


def read_npz(path: str, signature: Signature) -> dict[str, Any]:
    """One batch, by input name. A ragged input `x` is the arrays `x` and `x_lengths`."""
    arrays = read_arrays(path)
    names = [port.name for port in signature.input_tensors]
    if list(arrays) == [f"arr_{i}" for i in range(len(names))]:  # As np.savez names them.
        arrays = dict(zip(names, arrays.values(), strict=True))
    if missing := [name for name in names if name not in arrays]:
        raise Error(f"{path} lacks {', '.join(missing)}. It has: {', '.join(arrays) or 'nothing'}")
    return {port.name: _from_arrays(port, arrays) for port in leaves(signature.inputs)}


def _from_arrays(port: Port, arrays: dict[str, np.ndarray]) -> Any:
    if not port.ragged:
        return arrays[port.name]
    lengths = arrays[port.lengths]
    if lengths.dtype.kind == "f" and (np.abs(lengths) < 2**53).all() and not (lengths % 1).any():
        lengths = lengths.astype(np.int64)
    return Ragged(arrays[port.name], lengths)
