"""Splits a model at an If into two whole models, one for each branch.

What stands before and after the If is in both. So the padding is followed from the inputs that mark
it to the outputs, and a region that is packed may span the If.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.errors import Error
from onnxseq.model.editor import drop_unused
from onnxseq.model.finishing import finished
from onnxseq.model.nodes import ancestors, attribute, describe, needed
from onnxseq.packing.branches import conditions
from onnxseq.packing.branches.conditions import BRANCHES, condition_of

_WITH_STEPS = ("LSTM", "GRU", "RNN", "Attention", "Softmax")
_WORK = (*_WITH_STEPS[:-1], "MatMul", "Gemm", "Dense", "FeedForward", "Projections")


@dataclass
class Fork:
    name: str  # the If, as the report calls it
    node_name: str | None
    head: ir.Model  # the model, whose nodes beyond the condition are of no use
    condition: ir.Value
    paths: dict[bool, onnx.ModelProto]
    #: Whether the condition needs the network's work, which the paths then take as more inputs.
    is_late: bool


def fork_of(model: ir.Model, source: onnx.ModelProto, learn: Callable[[], Facts]) -> Fork | None:
    """At the first If that holds work, or that hides the steps from the work around it."""
    CommonSubexpressionEliminationPass()(model)
    facts = cache(learn)
    for node in conditions.ifs_of(model.graph):
        with suppress(Error):  # The model takes no generated input.
            if _holds_work(node) or _hides_steps(node, facts):
                if _needs_work(node):
                    conditions.measure_inputs_instead(model, node, facts())
                if _holds_work(node) or not _needs_work(node):
                    return _fork(model, source, node, facts)
    return None


def _fork(
    model: ir.Model, source: onnx.ModelProto, node: ir.Node, facts: Callable[[], Facts]
) -> Fork:
    computed = _computed_for(node, facts()) if _needs_work(node) else {}
    paths, place = {}, list(model.graph).index(node)
    for verdict in BRANCHES:
        path = model.clone()
        for old in [y for own in path.graph for y in own.outputs if y.name in computed]:
            dtype, shape = computed[str(old.name)]
            path.graph.inputs.append(new := ir.val(old.name, dtype, shape))
            old.name = f"{old.name}'"
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        conditions.assume(path, path.graph[place], verdict)
        drop_unused(path)
        for x in [x for x in path.graph.inputs if x.name in computed]:
            if not x.uses() and not x.is_graph_output():
                path.graph.inputs.remove(x)
        paths[verdict] = finished(path, source, [None] * len(source.graph.output))
        for port, y in zip(paths[verdict].graph.output, path.graph.outputs, strict=True):
            if port.type.HasField("tensor_type"):  # The declared shape may be the other branch's.
                port.type.tensor_type.ClearField("shape")
                if y.shape is not None:
                    ir.serde.serialize_shape_into(port.type, y.shape)
    return Fork(describe(node), node.name, model, condition_of(node), paths, bool(computed))


def _computed_for(node: ir.Node, facts: Facts) -> dict[str, tuple[ir.DataType | None, ir.Shape]]:
    """The work that the condition needs is done once. Each path makes its own masks."""
    assert node.graph is not None
    symbols = {
        size: declared
        for x in node.graph.inputs
        for size, declared in zip(facts.shape(x) or (), x.shape or (), strict=False)
    }
    head, after = ancestors([condition_of(node)], past_shapes=True), set[ir.Value]()
    for own in (own for own in node.graph if own in head):
        if _is_work(own) or (own.op_type != "Shape" and after.intersection(needed(own))):
            after.update(own.outputs)
    return {
        str(y.name): (facts.dtype(y), ir.Shape(symbols.get(n, fixed(n)) for n in shape))
        for y in after
        if (shape := facts.shape(y)) is not None and not facts.is_steady(y)
    }


def _is_work(node: ir.Node) -> bool:
    return any(name in node.op_type for name in (*_WORK, "Conv")) or _holds_work(node)


def _holds_work(node: ir.Node) -> bool:
    branches = filter(None, (attribute(node, name) for name in BRANCHES.values()))
    inner = (inner for branch in branches for inner in RecursiveGraphIterator(branch))
    return any(name in own.op_type for own in inner for name in _WORK)


def _needs_work(node: ir.Node) -> bool:
    return any(map(_is_work, ancestors([condition_of(node)], past_shapes=True)))


def _hides_steps(node: ir.Node, facts: Callable[[], Facts]) -> bool:
    """As a squeeze of the batch does, if there is attention or a recurrence to pack."""
    if not any(name in own.op_type for own in node.graph or () for name in _WITH_STEPS):
        return False
    shapes = (facts().shape(x) or () for x in needed(node))
    return any(list(map(fixed, shape)).count(None) > 1 for shape in shapes)
