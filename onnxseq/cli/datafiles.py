"""Reading one batch of a model's inputs from a file."""

from __future__ import annotations

from typing import Any

import onnx

from onnxseq.datasets.one_batch import from_arrays, is_npz, read_npz
from onnxseq.datasets.sample import first_rows
from onnxseq.model.signature import Signature, leaves


def read_sample(
    path: str, model: onnx.ModelProto, signature: Signature, most: int
) -> dict[str, Any]:
    """By input name: an .npz file, or the first rows of a data set."""
    if is_npz(path):
        return read_npz(path, signature)
    feeds = first_rows(path, model, most)
    return {port.name: from_arrays(port, feeds) for port in leaves(signature.inputs)}
