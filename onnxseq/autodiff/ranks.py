"""Finds the ranks that onnx's inference loses where axes or a shape are computed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.analysis.cases import Cases
from onnxseq.errors import Error
from onnxseq.model.editor import exposing
from onnxseq.runtime.runner import Runner


def with_ranks(proto: onnx.ModelProto, defaults: Mapping[str, ir.TensorProtocol]) -> ir.Model:
    """Inputs get their `defaults` back once inference can no longer take those for constants."""
    model = ir.from_proto(proto)
    if _unknown(model):
        from onnx_shape_inference import infer_symbolic_shapes  # Slow to import, and rarely needed.

        infer_symbolic_shapes(model, warn_on_missing=False)
    for x in model.graph.inputs:
        if x.name in defaults:
            x.const_value = defaults[str(x.name)]
            model.graph.register_initializer(x)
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
    proto, names = ir.to_proto(model), [str(value.name) for value in values]
    with suppress(Error):
        runner, cases = Runner(exposing(proto, names), "portable", threads=1), Cases(proto)
        # Sizes that the model needs alike are so in a square batch.
        for feeds in chain(cases.probes(), (cases.batch([n] * n) for n in (8, 64))):
            with suppress(Error):
                return runner.run(names, feeds)
    return []
