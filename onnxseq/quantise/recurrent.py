"""Replaces a model's ragged LSTM and GRU nodes by their int8 forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.errors import Error, Left
from onnxseq.graph.building import FLOAT, INT64, Op, shaped
from onnxseq.graph.emit import emit, inline_bodies, tidy
from onnxseq.model.editor import editing, take_over
from onnxseq.model.nodes import describe, kind, needed, operands
from onnxseq.model.operators import operator_of
from onnxseq.ops import rnn
from onnxseq.ops.rnn.int8 import quantise_weights

_INT8_FORMS = {rnn.LSTM: rnn.LSTMInt8, rnn.GRU: rnn.GRUInt8}
_QUANTISED = ("LSTMInt8", "GRUInt8", "DynamicQuantizeLSTM")


def to_int8(
    source: onnx.ModelProto, unpacked: Sequence[tuple[str, str]] = ()
) -> tuple[onnx.ModelProto, list[tuple[str, str]]]:
    """The new model, and the nodes that stay float32, each with the reason.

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
        reasons = "; ".join(f"{name} is {why}" for name, why in left)
        if not left and any(node.op_type in _QUANTISED for node in model.graph):
            reasons = "it is quantised already"
        raise Error(
            "int8: expected a model with a ragged LSTM or GRU to quantise, "
            f"but {reasons or 'it has none'}"
        )
    tidy(model)
    return ir.to_proto(model), left


def inlined(source: onnx.ModelProto) -> onnx.ModelProto:
    """`inline_bodies`, with int8 weights stored as their Scan reads them.

    OpenVINO refuses a Scan that reads a computed value from outside.
    """
    result = inline_bodies(source)
    if not any(function.name in _QUANTISED for function in source.functions):
        return result
    model = ir.from_proto(result)
    scans = [node for node in model.graph if kind(node) == "Scan"]
    for scan in (node for node in scans if str(node.outputs[0].name).startswith(_QUANTISED)):
        for value in dict.fromkeys(needed(scan)[len(scan.inputs) :]):
            if value.graph is model.graph and kind(value.producer()) not in ("", "Constant"):
                with suppress(Left):
                    stored = ir.val(f"{value.name}/stored", const_value=ir.tensor(_constant(value)))
                    model.graph.register_initializer(stored)
                    value.replace_all_uses_with(stored)
    tidy(model)
    return ir.to_proto(model)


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
    arrays = {value: _constant(value) for value in (W, R, B, P) if value is not None}
    for weights in (W, R):
        if not np.isfinite(arrays[weights]).all():
            raise Left("its weights are not finite")
    for weights in (w for w in (W, R) if w not in stored):
        stored[weights] = [
            op.initializer(ir.tensor(array), f"int8/{len(stored)}/{array.dtype}")
            for array in quantise_weights(arrays[weights])
        ]

    def view(value: ir.Value | None, *shape: int | None, dtype: ir.DataType = FLOAT) -> Any:
        """A stored model need not declare the types of its inner values."""
        if value is None or (value.dtype and value.shape is not None and value not in arrays):
            return value
        typed = op.Identity(value)
        typed.dtype = dtype
        return shaped(typed, arrays[value].shape if value in arrays else shape)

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


def _constant(value: ir.Value) -> np.ndarray:
    """Exporters often leave the slicing and joining of weights in the graph."""
    from onnx.reference import ReferenceEvaluator

    graph = value.graph
    assert graph is not None
    wanted, nodes = {value}, []
    for node in reversed(graph):
        if wanted.intersection(node.outputs):
            nodes.append(node)
            wanted.update(needed(node))
    if fed := next((x for x in graph.inputs if x in wanted), None):
        raise Left(f"its weights are not constant: they depend on the input {fed.name!r}")
    if any(node.domain for node in nodes):
        raise Left("its weights are not constant")
    known = {x.name: x.const_value.numpy() for x in wanted if x.const_value is not None}
    for node in reversed(nodes):
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(graph.opset_imports))
        results: Any = evaluator.run(None, known)  # type: ignore[arg-type]
        known.update(zip((y.name for y in node.outputs), results, strict=False))
    return np.asarray(known[value.name])
