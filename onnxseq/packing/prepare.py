"""Brings a model to the one form that the analysis reads."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION, OPSET
from onnxseq.model.editor import editing
from onnxseq.model.nodes import attribute, is_used, kind
from onnxseq.model.opset import at_our_opset
from onnxseq.model.protos import opsets_of
from onnxseq.ops.rnn.standard import CELLS
from onnxseq.packing import recurrent


def prepare(source: onnx.ModelProto) -> ir.Model:
    """A copy at our opset or later, with other people's functions inlined and no repeated node."""
    try:
        model = ir.from_proto(source)
        if model.functions:
            passes.InlinePass(criteria=lambda f: not f.domain.startswith("onnxseq."))(model)
        if opsets_of(source).get("", OPSET) < OPSET:
            model = ir.from_proto(at_our_opset(ir.to_proto(model) if source.functions else source))
        model.opset_imports.setdefault("", OPSET)
        if source.ir_version < 4:  # It had to list its weights as inputs.
            passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = max(model.ir_version, IR_VERSION)
        model.graph.sort()
        passes.CommonSubexpressionEliminationPass()(model)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model is malformed: {error.__cause__ or error}") from error
    with editing(model) as op:
        for node in list(model.graph):
            if kind(node) in CELLS and attribute(node, "layout"):
                recurrent.make_time_major(op, node)
    drop_unused(model)
    return model


def drop_unused(model: ir.Model, keep: Sequence[ir.Value] = ()) -> None:
    graph, kept = model.graph, set(keep)
    for node in reversed(list(graph)):
        if not any(is_used(output) or output in kept for output in node.outputs):
            graph.remove(node, safe=True)
