"""Replaces a model's ragged LSTM and GRU nodes by their int8 forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.errors import CheckFailed, Left
from onnxseq.graph.building import FLOAT, INT64, Op, typed
from onnxseq.graph.emit import emit
from onnxseq.model.constants import computed_weights
from onnxseq.model.editor import editing, take_over
from onnxseq.model.finishing import tidy_keeping_inputs
from onnxseq.model.nodes import describe, kind, operands
from onnxseq.model.operators import operator_of
from onnxseq.ops import rnn
from onnxseq.ops.rnn.int8 import quantise_weights

_INT8_FORMS = {rnn.LSTM: rnn.LSTMInt8, rnn.GRU: rnn.GRUInt8}


def to_int8(
    source: onnx.ModelProto, unpacked: Sequence[tuple[str, str]] = ()
) -> tuple[onnx.ModelProto | None, list[tuple[str, str]]]:
    """The new model, if any node has changed, and the nodes that stay float32, with reasons.

    `unpacked` are the nodes that `pack` left, with its reasons.
    """
    model, left, changed = ir.from_proto(source), [], False
    with editing(model, "int8") as op:
        stored: dict[ir.Value, list[ir.Value]] = {}  # Shared weights stay shared.
        for node in list(model.graph):
            operator = operator_of(node, model.opset_imports)
            if not isinstance(operator, rnn.LSTM | rnn.GRU):
                continue
            try:
                _replace(op, node, operator, stored)
                changed = True
            except Left as why:
                left.append((describe(node), f"not int8, since {why}"))
    left += _standard_layers(model.graph, dict(unpacked))
    if not changed:
        return None, left
    tidy_keeping_inputs(model)
    return ir.to_proto(model), left


def expect_near(whole: np.ndarray, scales: np.ndarray, weights: np.ndarray, node: str) -> None:
    """A recurrence can hide wrong weights in its own noise, so they are checked by themselves."""
    steps = scales[..., np.newaxis]
    if not (np.abs(whole * steps - weights) <= 0.501 * steps).all():
        raise CheckFailed(f"the int8 model failed its check: the weights of {node} are off")


def _standard_layers(graph: ir.Graph, reasons: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name in (describe(node) for node in graph if kind(node) in ("LSTM", "GRU")):
        why = reasons.get(name, "it is a standard node, which `pack` has to convert")
        yield name, f"not int8, since {why}"


def _replace(
    op: Op, node: ir.Node, operator: rnn.LSTM | rnn.GRU, stored: dict[ir.Value, list[ir.Value]]
) -> None:
    if operator.save:
        raise Left("it is being trained")
    x, lengths, W, R, B, h, c, P = operands(node, 8)
    arrays = {value: computed_weights(value) for value in (W, R, B, P) if value is not None}
    for weights in (W, R):
        if not np.isfinite(arrays[weights]).all():
            raise Left("its weights are not finite")
    for weights in (w for w in (W, R) if w not in stored):
        whole, scales = quantise_weights(arrays[weights])
        expect_near(whole, scales, arrays[weights], describe(node))
        stored[weights] = [
            op.initializer(ir.tensor(array), f"int8/{len(stored)}/{array.dtype}")
            for array in (whole, scales)
        ]

    def view(value: ir.Value | None, *shape: int | None, dtype: ir.DataType = FLOAT) -> Any:
        """A stored model need not declare the types of its inner values."""
        if value is None or (value.dtype and value.shape is not None and value not in arrays):
            return value
        sizes = arrays[value].shape if value in arrays else shape
        return typed(op.Identity(value), dtype, *sizes)

    (W8, W_scale), (R8, R_scale) = stored[W], stored[R]
    options = {name: value for name, value in operator.attributes().items() if name != "save"}
    results = emit(
        op,
        _INT8_FORMS[type(operator)](**options),
        *(view(x, None, None), view(lengths, None, dtype=INT64), W8, R8, W_scale, R_scale),
        *(view(B), view(h, None, None, None), view(c, None, None, None), view(P)),
    )
    for old, new in zip(node.outputs, results if operator.final_state else [results], strict=False):
        take_over(op, old, new)
