"""The one form in which `pack`, `grad` and `VariableLength` read other people's models."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION, OPSET
from onnxseq.model.editor import copy_of, editing, replace
from onnxseq.model.nodes import attribute, describe, kind
from onnxseq.model.opset import at_our_opset
from onnxseq.model.protos import is_emitted, opsets_of
from onnxseq.model.unsigned import make_unsigned
from onnxseq.ops.rnn.standard import CELLS


def normalised(source: onnx.ModelProto, keeps: Callable[[ir.Function], bool]) -> ir.Model:
    """A sorted copy at our opset or later, with time-major recurrences.

    Calls are inlined, but for those of the functions that it `keeps`.
    """
    try:
        model = ir.from_proto(source)
        if model.functions:
            passes.InlinePass(lambda function: not keeps(function))(model)
            passes.RemoveUnusedFunctionsPass()(model)
        if source.ir_version < 4:  # It had to list its weights as inputs.
            passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = max(model.ir_version, IR_VERSION)
        model.graph.sort()
        if any(node.domain == "com.microsoft" for node in RecursiveGraphIterator(model.graph)):
            model.opset_imports.setdefault("com.microsoft", 1)  # onnxruntime does without it.
        if model.opset_imports.setdefault("", OPSET) < OPSET:
            model = ir.from_proto(at_our_opset(ir.to_proto(model)))
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model is malformed: {error.__cause__ or error}") from error
    make_unsigned(model)
    scales_by_group = opsets_of(source).get("", OPSET) < 21
    for node in list(RecursiveGraphIterator(model.graph)):
        if kind(node) == "GroupNormalization" and scales_by_group:
            _scale_by_channel(model, node)
        elif kind(node) in CELLS and attribute(node, "layout") and node.graph is model.graph:
            _make_time_major(model, node)
        elif kind(node) == "Concat" and len(node.inputs) == 1:  # What is left of an empty cache.
            node.op_type = "Identity"
            node.attributes.clear()
    return model


def normalised_for_later(source: onnx.ModelProto) -> ir.Model:
    """For a pass before those that report on nodes. One without a name keeps its description."""
    model = normalised(source, keeps=is_emitted)
    for node in RecursiveGraphIterator(model.graph):
        node.name = node.name or node.outputs[0].name
    return model


def _scale_by_channel(model: ir.Model, node: ir.Node) -> None:
    """Before opset 21, it has a scale and a bias for each group. onnx's converter misses that."""
    if node.graph is not model.graph:
        raise Error(f"{describe(node)} is in a subgraph, and cannot be brought to opset {OPSET}")
    x, *by_group = node.inputs
    with editing(model, "by_channel", before=node) as op:
        channels = op.Shape(x, start=1, end=2)
        columns = [op.Unsqueeze(values, [1]) for values in by_group]
        repeated = [op.Expand(column, op.Div(channels, op.Size(column))) for column in columns]
        replace(op, node, copy_of(op, node, [x, *(op.Reshape(v, channels) for v in repeated)]))


def _make_time_major(model: ir.Model, node: ir.Node) -> None:
    """onnxruntime refuses `layout=1`."""
    with editing(model, "time_major", before=node) as op:
        inputs = [
            op.Transpose(x, perm=[1, 0, 2]) if x is not None and i in (0, 5, 6) else x
            for i, x in enumerate(node.inputs)
        ]
        y, *finals = copy_of(op, node, inputs, {"layout": 0})
        finals = [op.Transpose(final, perm=[1, 0, 2]) for final in finals]
        replace(op, node, [op.Transpose(y, perm=[2, 0, 1, 3]), *finals])
