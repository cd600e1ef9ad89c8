"""Brings a model, as it was downloaded, into the form that the rules are written for."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.autodiff.fused import spell_out_fused
from onnxseq.autodiff.loop_form import restate_loops
from onnxseq.autodiff.padding import restate_padding, trim_first_pool
from onnxseq.autodiff.ranks import with_ranks
from onnxseq.autodiff.standard_rnn import as_ragged, obstacle
from onnxseq.autodiff.sweep import Path
from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION, OPSET
from onnxseq.graph.definition import find
from onnxseq.graph.emit import emit
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import kind, subgraphs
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
        restate_padding(model.graph)
        _forget_shapes_after_unbind(model)
        defaults = _take_defaults(model.graph)
        if not model.functions:
            # Exporters often declare the example's sizes for outputs, and a default's elsewhere.
            inner = [y for node in model.graph for y in node.outputs] if defaults else []
            _forget_sizes([*model.graph.outputs, *inner])
        model.ir_version = IR_VERSION
        proto = _expanded(ir.to_proto(model))
        if opsets_of(proto)[""] > OPSET:
            proto = onnx.shape_inference.infer_shapes(at_our_opset(proto), data_prop=True)
        return with_ranks(_with_pools_trimmed(proto), defaults)
    except Exception as error:
        cause = error.__cause__ or error
        raise Error(
            f"cannot bring the model to opset {OPSET} and infer its shapes: {cause}"
        ) from error


def for_backward(model: ir.Model, sources: Iterable[ir.Value], names: Iterable[str]) -> Path:
    """Swaps in the nodes that keep what their gradients need, and returns the path to `names`."""
    sources, names = list(sources), set(names)

    def path() -> Path:
        targets = (y for y in model.graph.outputs if y.name in names)
        return Path(model.graph, sources, targets, list(model.functions.values()))

    restate_loops(model, path().nodes)
    spell_out_fused(model, path().nodes)
    for node in path().nodes:
        if kind(node) in CELLS and not obstacle(node):
            with editing(model, "ragged", before=node) as op:
                replace(op, node, as_ragged(op, node))
    for node in path().nodes:
        operator = operator_of(node, model.opset_imports)
        if operator and operator.trains_by_body:
            with editing(model, "body", before=node) as op:
                if (results := operator.for_training(op, *node.inputs)) is not None:
                    replace(op, node, results if isinstance(results, tuple) else [results])
        elif operator and (saving := operator.for_backward()) != operator:
            with editing(model, "saved", before=node) as op:
                replace(op, node, emit(op, saving, *node.inputs))
    return path()


def _expanded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With shapes, and with the definition in place of each node that is in `EXPANDED`."""
    version = opsets_of(proto)[""]
    for _ in range(_MOST_EXPANSIONS):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        if not (nodes := [n for n in proto.graph.node if n.op_type in EXPANDED and not n.domain]):
            break
        for node in nodes:
            known = onnx.defs.get_schema(node.op_type, version).attributes
            if unknown := [entry.name for entry in node.attribute if entry.name not in known]:
                raise Error(f"{node.op_type} has no attribute {unknown[0]} in opset {version}")
        kinds = [("", node.op_type) for node in nodes]
        proto = onnx.inliner.inline_selected_functions(proto, kinds, inline_schema_functions=True)
    return proto


def _with_pools_trimmed(proto: onnx.ModelProto) -> onnx.ModelProto:
    """One at a time, since each changes the sizes that are inferred after it."""
    if not any(a.name == "ceil_mode" and a.i for n in proto.graph.node for a in n.attribute):
        return proto
    while trim_first_pool(model := ir.from_proto(proto)):
        _forget_sizes(y for node in model.graph for y in node.outputs)
        proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    return proto


def _take_defaults(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Shape inference would take them for constants."""
    defaults = {}
    for x in graph.inputs:
        if x.const_value is not None:
            del graph.initializers[str(x.name)]
            defaults[str(x.name)], x.const_value = x.const_value, None
    return defaults


def _forget_shapes_after_unbind(model: ir.Model) -> None:
    """TorchScript's exporter declares them as if the axis were kept."""
    if not any(kind(node) == "SplitToSequence" for node in model.graph):
        return
    for node in RecursiveGraphIterator(model.graph):
        states = [x for body in subgraphs(node) for x in body.inputs[2:] if kind(node) == "Loop"]
        for value in (*node.outputs, *states):
            value.shape = None


def _forget_sizes(values: Iterable[ir.Value]) -> None:
    """Inference finds the true ones again."""
    for y in values:
        if y.shape is not None and y.producer() is not None:
            y.shape = ir.Shape(None if isinstance(size, int) else size for size in y.shape)
