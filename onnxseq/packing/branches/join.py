"""Makes one model again of the two paths of a fork, however they have been rewritten."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.model.finishing import finished
from onnxseq.model.nodes import ancestors, subgraphs
from onnxseq.model.weight_store import array_of
from onnxseq.packing.branches.conditions import BRANCHES
from onnxseq.packing.branches.fork import Fork

ByName = Mapping[str | None, ir.Value]
_LEAST_SHARED = 256  # elements. Each branch has its own copy of a smaller weight.


def joined(
    fork: Fork, paths: Mapping[bool, onnx.ModelProto], source: onnx.ModelProto
) -> onnx.ModelProto:
    """One If, which gives every output but those that come before it. It uses up `fork`."""
    model, graph = fork.head, fork.head.graph
    head = ancestors([fork.condition], past_shapes=True)
    known = {x.name: x for x in (*graph.inputs, *(y for node in head for y in node.outputs))}
    results = {
        y.name: ir.Value(name=y.name, type=y.type) for y in graph.outputs if y.name not in known
    }
    outputs = [(known | results)[y.name] for y in graph.outputs]
    graph.outputs.clear()
    branches = {
        name: _as_branch(ir.from_proto(paths[verdict]), model, known, results)
        for verdict, name in BRANCHES.items()
    }
    for node in [node for node in graph if node not in head]:
        for inner in (node, *_inside(node)):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node)
    given = list(results.values())
    graph.append(ir.node("If", [fork.condition], branches, outputs=given, name=fork.node_name))
    graph.outputs.extend(outputs)
    RemoveUnusedNodesPass()(model)
    _share_weights(model)
    return finished(model, source, [None] * len(outputs))


def _inside(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in RecursiveGraphIterator(graph)]


def _as_branch(path: ir.Model, model: ir.Model, known: ByName, results: ByName) -> ir.Graph:
    graph, own = path.graph, {y.name: y for y in path.graph.outputs}
    graph.outputs.clear()
    for y in map(own.__getitem__, results):  # A branch's outputs are values of its own.
        graph.append(end := ir.node("Identity", [y]))
        graph.outputs.extend(end.outputs)
        end.outputs[0].type = y.type
    for x in list(graph.inputs):
        x.replace_all_uses_with(known[x.name])
        graph.initializers.pop(str(x.name), None)
    graph.inputs.clear()
    for node in graph:
        for y in node.outputs:  # Another branch may give the same name another size.
            y.shape = y.shape and ir.Shape(n if isinstance(n, int) else None for n in y.shape)
    model.functions.update(path.functions)
    for domain, version in path.opset_imports.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, version))
    return graph


def _share_weights(model: ir.Model) -> None:
    """What several branches hold is stored once, outside them."""
    alike: dict[object, list[ir.Value]] = defaultdict(list)
    for graph in model.graphs():
        for weight in graph.initializers.values():
            tensor = weight.const_value
            if tensor is not None and tensor.size >= _LEAST_SHARED and not weight.is_graph_input():
                digest = hashlib.sha256(array_of(tensor).tobytes()).digest()
                alike[tensor.dtype, tuple(tensor.shape), digest].append(weight)
    for first, *others in (own for own in alike.values() if len({x.graph for x in own}) > 1):
        for weight in (first, *others):
            if (owner := weight.graph) is not None and owner is not model.graph:
                del owner.initializers[str(weight.name)]
                weight.replace_all_uses_with(first)
        if first.graph is not model.graph:
            while first.name in model.graph.initializers:
                first.name = f"{first.name}'"
            model.graph.register_initializer(first)
        _bring_to_kernels(first)


def _bring_to_kernels(weight: ir.Value) -> None:
    """onnxruntime 1.27 shows a kernel only its own graph's constants, which this Reshape becomes.

    The kernel would otherwise lay the weight out again on each run. 1.32 does not need it.
    """
    for node, index in list(weight.uses()):
        if node.overload and node.graph is not None and node.graph is not weight.graph:
            sizes = ir.tensor(np.array(list(weight.shape or ()), np.int64))
            shape = ir.node("Constant", [], {"value": sizes})
            view = ir.node("Reshape", [weight, *shape.outputs])
            view.outputs[0].type, view.outputs[0].shape = weight.type, weight.shape
            node.graph.insert_before(node, [shape, view])
            node.replace_input_with(index, view.outputs[0])
