"""Finds the ranks that onnx's inference loses where axes or a shape are computed."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.model.editor import exposing
from onnxseq.model.signature import Signature
from onnxseq.runtime.session import Session

# The size of each dynamic axis, and the value of each integer: an id, or a length.
_TRIALS = ((8, 1), (8, 8), (64, 1), (64, 64))
_MOST_ELEMENTS = 2**24


def with_ranks(model: ir.Model) -> ir.Model:
    if _unknown(model):
        from onnx_shape_inference import infer_symbolic_shapes  # Slow to import, and rarely needed.

        infer_symbolic_shapes(model, warn_on_missing=False)
    if unknown := _unknown(model):
        for value, array in zip(unknown, _observe(model, unknown), strict=False):
            if isinstance(array, np.ndarray):
                value.dtype = value.dtype or ir.DataType.from_numpy(array.dtype)
                value.shape = ir.Shape([None] * array.ndim)
    return model


def _unknown(model: ir.Model) -> list[ir.Value]:
    return [y for node in model.graph for y in node.outputs if y.name and y.shape is None]


def _observe(model: ir.Model, values: list[ir.Value]) -> list[np.ndarray]:
    """A rank does not change with the input, so one run shows it. Gives [] if none succeeds."""
    proto = exposing(model, names := [str(value.name) for value in values])
    ports = Signature.of(proto).input_tensors
    for size, integer in _TRIALS:
        feeds = {}
        for port in ports:
            shape = [d if isinstance(d, int) else size for d in port.shape or ()]
            if port.dtype is not None and math.prod(shape) <= _MOST_ELEMENTS:
                feeds[port.name] = np.full(
                    shape, integer if port.dtype.kind == "i" else 1, port.dtype
                )
        try:
            return Session(proto, "portable", threads=1).run(names, feeds)
        except Error:
            continue
    return []
