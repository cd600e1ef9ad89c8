"""Brings a model, as it was downloaded, into the form that the rules are written for."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx.inliner
import onnx_ir as ir

from onnxseq.autodiff.ranks import with_ranks
from onnxseq.autodiff.standard_rnn import as_ragged, obstacle
from onnxseq.autodiff.sweep import Path
from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION, OPSET
from onnxseq.graph.definition import find
from onnxseq.graph.emit import emit
from onnxseq.model.editor import editing, replace
from onnxseq.model.normalise import normalised
from onnxseq.model.operators import check_nodes, operator_of
from onnxseq.model.opset import at_our_opset
from onnxseq.model.protos import opsets_of
from onnxseq.ops.rnn.standard import CELLS

# These are differentiated through the functions that ONNX defines them by.
EXPANDED = (
    "Attention",
    "GroupNormalization",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "RMSNormalization",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "Swish",
)
_MOST_EXPANSIONS = 3  # One may be defined by another.


def prepare(proto: onnx.ModelProto) -> ir.Model:
    """A sorted copy at our opset, with shapes, and no functions but those of our operators."""
    check_nodes(proto)
    opsets = opsets_of(proto)
    model = normalised(proto, keeps=lambda f: find(f.domain, f.name, opsets) is not None)
    try:
        if not model.functions:
            _forget_output_sizes(model.graph)
        model.ir_version = IR_VERSION
        proto = ir.to_proto(model)
        for _ in range(_MOST_EXPANSIONS):
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
            if not (kinds := [("", n.op_type) for n in proto.graph.node if n.op_type in EXPANDED]):
                break
            proto = onnx.inliner.inline_selected_functions(
                proto, kinds, inline_schema_functions=True
            )
        if opsets_of(proto)[""] > OPSET:
            proto = onnx.shape_inference.infer_shapes(at_our_opset(proto), data_prop=True)
        return with_ranks(ir.from_proto(proto))
    except Exception as error:
        cause = error.__cause__ or error
        raise Error(
            f"cannot bring the model to opset {OPSET} and infer its shapes: {cause}"
        ) from error


def for_backward(model: ir.Model, sources: Iterable[ir.Value], names: Iterable[str]) -> Path:
    """Swaps in the nodes that keep what their gradients need, and returns the path to `names`."""
    sources, names = list(sources), set(names)

    def path() -> Path:
        return Path(model.graph, sources, (y for y in model.graph.outputs if y.name in names))

    for node in path().nodes:
        if not node.domain and node.op_type in CELLS and not obstacle(node):
            with editing(model, "ragged", before=node) as op:
                replace(op, node, as_ragged(op, node))
    for node in path().nodes:
        operator = operator_of(node, model.opset_imports)
        if operator and (saving := operator.for_backward()) != operator:
            with editing(model, "saved", before=node) as op:
                replace(op, node, emit(op, saving, *node.inputs))
    return path()


def _forget_output_sizes(graph: ir.Graph) -> None:
    """Exporters often declare the example's sizes there. Inference finds the true ones again."""
    for y in graph.outputs:
        if y.shape is not None and y.producer() is not None:
            y.shape = ir.Shape(None if isinstance(size, int) else size for size in y.shape)
