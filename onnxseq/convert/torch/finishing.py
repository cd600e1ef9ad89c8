"""Turns the exporter's graph into our file: operators, names, sizes, and no trace of the source."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator
from onnxscript.optimizer import fold_constants

from onnxseq.analysis.axes import Axes
from onnxseq.convert.torch import internals
from onnxseq.convert.torch.arguments import Call
from onnxseq.convert.torch.loops.lowering import lower_loops
from onnxseq.convert.torch.lowering import lower_placeholders
from onnxseq.convert.torch.trace import WEIGHT_PREFIX, Trace
from onnxseq.convert.torch.training_notes import FROZEN, keeping_dropouts, note_padding_rows
from onnxseq.convert.torch.unpadding import widen_packed_stretches
from onnxseq.graph.building import FLOAT, IR_VERSION, TO_THE_END, constant, dims
from onnxseq.graph.checks import checked_lengths, failed_check
from onnxseq.graph.emit import tidy
from onnxseq.model.editor import editing
from onnxseq.model.for_training import DETACHED, PADDING_ROW, Notes
from onnxseq.model.nodes import LEARNED, kind, operands
from onnxseq.model.protos import check_size
from onnxseq.model.signature import to_metadata


def finish(
    model: ir.Model,
    traced: Trace,
    call: Call,
    axes: Axes,
    module: torch.nn.Module,
    left_out: list[str],
) -> onnx.ModelProto:
    graph, learned = model.graph, dict(module.named_parameters(remove_duplicate=False))
    state = {*learned, *module.state_dict()}
    weights = list(graph.initializers.values())
    names = [str(weight.name).removeprefix(WEIGHT_PREFIX) for weight in weights]
    ir.convenience.rename_values(weights, names)
    for weight, name in zip(weights, names, strict=True):
        weight.meta[FROZEN] = name not in learned or not learned[name].requires_grad
    _zero_shut_queries(model)
    note_padding_rows(model)
    passes.InlinePass()(model)
    with keeping_dropouts(model):
        _simplify(model, {weight for weight in weights if weight.name in state})
    check_size(sum(w.const_value.nbytes for w in graph.initializers.values() if w.const_value))
    widen_packed_stretches(model)
    lower_placeholders(model)
    lower_loops(model, traced.repeats)
    _check_ragged_inputs(model, call)
    passes.OutputFixPass()(model)
    _name_values(graph, list(call.example), traced.output_names)
    _name_sizes(graph, call, axes)
    tidy(model)
    lines = ((node, internals.line_of(node)) for node in RecursiveGraphIterator(graph))
    traced.node_lines = {str(node.name): line for node, line in lines if line}
    _forget_source(model)
    for weight in (weight for weight in weights if weight.name in learned):
        if weight.const_value is not None and weight.const_value.size == 1:
            weight.const_value.metadata_props[LEARNED] = "1"
    model.metadata_props.update(
        to_metadata(call.tree, traced.outputs, not axes.batch, {}, foreign=True)
    )
    floats = (w for w in graph.initializers.values() if w.dtype and w.dtype.is_floating_point())
    frozen = [str(weight.name) for weight in floats if weight.meta.get(FROZEN)]
    model.metadata_props.update(Notes(frozen, left_out).to_metadata())
    model.ir_version, graph.name = IR_VERSION, "onnxseq"
    model.producer_name, model.producer_version = "onnxseq", version("onnxseq")
    return ir.to_proto(model)


def _zero_shut_queries(model: ir.Model) -> None:
    """Under a mask of -inf, PyTorch's attention gives zeros where the exporter's gives NaN."""
    for node in [node for node in model.graph if kind(node) == "Softmax"]:
        weights, uses = node.outputs[0], list(node.outputs[0].uses())
        is_masked = kind(operands(node, 1)[0].producer()) == "Add"
        is_bare = all(kind(user) != "IsNaN" for user, _ in uses)
        if is_masked and is_bare and internals.is_from(node, "scaled_dot_product_attention"):
            with editing(model, "shut", before=weights.consumers()[0]) as op:
                mended = op.Where(op.IsNaN(weights), constant(op, 0, FLOAT), weights)
            for user, position in uses:
                user.replace_input_with(position, mended)


def _simplify(model: ir.Model, weights: set[ir.Value]) -> None:
    """Folds constants, but no weight, which would lose its name. onnxruntime does that on load."""

    def may_fold(node: ir.Node) -> bool | None:
        return False if kind(node) == "Dropout" or weights.intersection(node.inputs) else None

    passes.RemoveUnusedNodesPass()(model)
    fold_constants(model, onnx_shape_inference=True, should_fold=may_fold)
    _drop_whole_slices(model.graph)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    # `grad` takes every initializer for a weight, so other constants become nodes.
    for value in list(model.graph.initializers.values()):
        if value not in weights and value.const_value is not None:
            node = ir.node("Constant", [], {"value": value.const_value})
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            model.graph.insert_before(model.graph[0], node)
            value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
            del model.graph.initializers[str(value.name)]
    passes.CommonSubexpressionEliminationPass()(model)


def _drop_whole_slices(graph: ir.Graph) -> None:
    """The `:` of `x[:, 0]` is a node, and would make `pack` think that all of `x` is read."""
    for node in graph:
        if node.op_type == "Slice" and len(node.inputs) == 5:
            x, start, end, _, step = node.inputs
            if x is not None and [*map(_number, (start, end, step))] == [0, TO_THE_END, 1]:
                node.outputs[0].replace_all_uses_with(x, replace_graph_outputs=True)


def _number(value: ir.Value | None) -> int | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _check_ragged_inputs(model: ir.Model, call: Call) -> None:
    inputs = dict(zip(call.example, model.graph.inputs, strict=True))
    with editing(model, "lengths") as op:
        for port in (port for port in call.ports if port.ragged):
            uses = list(inputs[port.lengths].uses())
            # Our operators check their lengths themselves.
            if not all(node.domain for node, _ in uses):
                values, lengths = (inputs[name] for name in port.names)
                checked = checked_lengths(op, values, lengths, f"input {port.name}")
                for node, position in uses:
                    node.replace_input_with(position, checked)


def _name_values(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Inputs and outputs get their names, weights keep theirs, and the rest are numbered."""
    for number, node in enumerate(RecursiveGraphIterator(graph)):
        if not failed_check(node.name or ""):
            node.name = f"{node.op_type}_{number}"
        for position, value in enumerate(node.outputs):
            if value.name != "":  # which marks an optional output that is left out
                value.name = f"v{number}_{position}"
    for name in graph.initializers.keys() & {*inputs, *outputs}:
        ir.convenience.rename_values([graph.initializers[name]], [f"{name}_weight"])
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def _name_sizes(graph: ir.Graph, call: Call, axes: Axes) -> None:
    """Linked axes share a name, and sizes that are derived from them have none."""
    symbols, inputs = axes.symbols(), iter(graph.inputs)
    declared: dict[ir.Value, list[str | None]] = {}
    for i, port in enumerate(call.ports):
        value = next(inputs)
        own = [symbols.get((i, axis)) for axis in range(len(dims(value)) + port.ragged)]
        declared[value] = [f"{port.name}_total", *own[2:]] if port.ragged else own
        if port.ragged:
            declared[next(inputs)] = own[:1]
    names = {
        str(size): name
        for value, own in declared.items()
        for size, name in zip(dims(value), own, strict=True)
        if not isinstance(size, int)
    }
    formals = [x for own in (graph, *graph.subgraphs()) for x in own.inputs]
    for value in (*formals, *(v for n in RecursiveGraphIterator(graph) for v in n.outputs)):
        if value.shape is not None:
            sizes = declared.get(value) or [names.get(str(size)) for size in value.shape]
            pairs = zip(value.shape, sizes, strict=True)
            value.shape = ir.Shape(size if isinstance(size, int) else name for size, name in pairs)


def _forget_source(model: ir.Model) -> None:
    """The exporter notes stack traces, with their paths, all over the model."""
    graph = model.graph
    nodes = list(RecursiveGraphIterator(graph))
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in nodes for v in n.outputs)]
    items: list[Any] = [model, *model.graphs(), *nodes, *values]
    for item in items:
        for key in item.metadata_props.keys() - {DETACHED, PADDING_ROW}:
            del item.metadata_props[key]
        item.doc_string = None
