"""Turns the exporter's graph into our file: operators, names, sizes, and no trace of the source."""

from __future__ import annotations

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator
from onnxscript.optimizer import fold_constants

from onnxseq.convert.torch.arguments import Call
from onnxseq.convert.torch.axes import Axes
from onnxseq.convert.torch.lowering import lower_placeholders
from onnxseq.convert.torch.trace import WEIGHT_PREFIX, Trace
from onnxseq.convert.torch.unpadding import widen_packed_stretches
from onnxseq.graph.building import IR_VERSION, TO_THE_END, Op, dims
from onnxseq.graph.checks import checked_lengths, failed_check
from onnxseq.graph.emit import new_builder, tidy
from onnxseq.model.signature import leaves, to_metadata


def finish(traced: Trace, call: Call, axes: Axes, state: Collection[str]) -> onnx.ModelProto:
    """`state` names the module's weights."""
    model, graph = traced.model, traced.model.graph
    weights = list(graph.initializers.values())
    names = [str(weight.name).removeprefix(WEIGHT_PREFIX) for weight in weights]
    ir.convenience.rename_values(weights, names)
    _simplify(model, {weight for weight in weights if weight.name in state})
    op = new_builder(graph)
    widen_packed_stretches(op, graph)
    lower_placeholders(op, model)
    _check_ragged_inputs(op, graph, call)
    passes.OutputFixPass()(model)
    _name_values(graph, [n for port in leaves(call.tree) for n in port.names], traced.output_names)
    _name_sizes(graph, call, axes)
    tidy(model)
    _forget_source(model)
    model.metadata_props.update(
        to_metadata(call.tree, traced.outputs, not axes.batch, {}, foreign=True)
    )
    model.ir_version, graph.name = IR_VERSION, "onnxseq"
    model.producer_name, model.producer_version = "onnxseq", version("onnxseq")
    return ir.to_proto(model)


def _simplify(model: ir.Model, weights: set[ir.Value]) -> None:
    """Folds constants, but no weight, which would lose its name. onnxruntime does that on load."""

    def may_fold(node: ir.Node) -> bool | None:
        return False if weights.intersection(node.inputs) else None

    passes.InlinePass()(model)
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
            if x is not None and (_number(start), _number(end), _number(step)) == (
                0,
                TO_THE_END,
                1,
            ):
                node.outputs[0].replace_all_uses_with(x, replace_graph_outputs=True)


def _number(value: ir.Value | None) -> int | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _check_ragged_inputs(op: Op, graph: ir.Graph, call: Call) -> None:
    inputs = iter(graph.inputs)
    for given in call.inputs:
        values = next(inputs)
        if given.ragged:
            lengths = next(inputs)
            uses = list(lengths.uses())
            # Our operators check their lengths themselves.
            if not all(node.domain for node, _ in uses):
                checked = checked_lengths(op, values, lengths, f"input {given.name}")
                for node, position in uses:
                    node.replace_input_with(position, checked)
    graph.sort()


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
    for i, given in enumerate(call.inputs):
        value = next(inputs)
        own = [symbols.get((i, axis)) for axis in range(len(dims(value)) + given.ragged)]
        declared[value] = [f"{given.name}_total", *own[2:]] if given.ragged else own
        if given.ragged:
            declared[next(inputs)] = own[:1]
    names = {
        str(size): name
        for value, own in declared.items()
        for size, name in zip(dims(value), own, strict=True)
        if not isinstance(size, int)
    }
    for value in (*graph.inputs, *(v for n in RecursiveGraphIterator(graph) for v in n.outputs)):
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
        item.metadata_props.clear()
        item.doc_string = None
