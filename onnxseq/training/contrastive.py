"""The contrastive loss: each row of one side has to pick its own among the rows of the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.padding import real_in_graph
from onnxseq.analysis.roles import LENGTHS, Role, markers_among
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, INT64, Op, cast, count_to, dims, rank, shaped, size
from onnxseq.graph.emit import emit
from onnxseq.model.editor import claim
from onnxseq.model.signature import Fixed, Named, Port, Tree
from onnxseq.ops.variable_length import Pool
from onnxseq.training.losses import CONTRASTIVE, Loss, Prediction, mean_of

PAIRS = "pairs"
_SECOND = "paired_"  # before the names of the second side
_SCALE = 20.0  # of the cosines, as in sentence-transformers


def add_second_side(model: ir.Model) -> None:
    """The same nodes again, on the same weights, so that each side keeps its own padding."""
    graph, twin = model.graph, model.graph.clone()
    inputs, outputs = [x for x in twin.inputs if not x.is_initializer()], list(twin.outputs)
    twin.inputs.clear()
    twin.outputs.clear()
    for name, weight in twin.initializers.items():
        weight.replace_all_uses_with(graph.initializers[name])
    values = [*inputs, *(y for node in RecursiveGraphIterator(twin) for y in node.outputs)]
    claim(graph, [f"{_SECOND}{value.name}" for value in values if value.name])
    for value in values:
        value.name = value.name and _SECOND + value.name
        if value.shape is not None:  # onnxruntime takes sizes of one name to be equal.
            shaped(value, (d if isinstance(d, int) else _second_symbol(d) for d in value.shape))
    twin.remove(nodes := list(twin))
    graph.extend(nodes)
    graph.inputs.extend(inputs)
    graph.outputs.extend(outputs)


def of_two_sides(prediction: Prediction, inputs: Sequence[Tree], roles: Sequence[Role]) -> Loss:
    """After `add_second_side`, whose inputs are the targets."""
    anchors, candidates = (_vectors(prediction, roles, side) for side in ("", _SECOND))
    return _loss(prediction.op, anchors, candidates, list(map(_second_tree, inputs)))


def of_one_batch(prediction: Prediction) -> Loss:
    """Both sides in one pass, which is quicker. The first `pairs` rows are the first side."""
    op, rows = prediction.op, _vectors(prediction, (), "")
    pairs, port = prediction.target(PAIRS, INT64, [1], ragged=False)
    parts = op.Slice(rows, [0], pairs), op.Slice(rows, pairs, size(op, rows))
    anchors, candidates = (shaped(part, [None, dims(rows)[1]]) for part in parts)
    return _loss(op, anchors, candidates, [port])


def _loss(op: Op, anchors: Value, candidates: Value, targets: list[Tree]) -> Loss:
    def unit(x: Value) -> Value:
        squares = op.ReduceSum(op.Mul(x, x), [1])
        return shaped(op.Div(x, op.Sqrt(op.Max(squares, 1e-24))), dims(x))

    pairs = size(op, anchors)
    wrong, expected = op.Less(size(op, candidates), pairs), "a second row for each first one"
    own = count_to(op, checks.guard(op, pairs, wrong, CONTRASTIVE, expected))
    scores = op.Gemm(unit(anchors), unit(candidates), alpha=_SCALE, transB=1)
    picked = op.GatherElements(op.LogSoftmax(scores), op.Unsqueeze(own, [1]), axis=1)
    return mean_of(op, op.Neg(picked), op.Size(own), *targets)


def _vectors(prediction: Prediction, roles: Sequence[Role], side: str) -> Value:
    """One for each row. Where the model gives one for each step, their mean over the real ones."""
    op, port = prediction.op, prediction.port
    y = cast(op, prediction.outputs[side + port.name], FLOAT)
    axes = 0 if y.shape is None else rank(y)
    if axes == 2:
        lengths = prediction.outputs[side + port.lengths] if port.ragged else None
        return y if lengths is None else emit(op, Pool("mean"), y, lengths)
    markers = [role for role in markers_among(roles) if _marks_rows(role)]
    if axes != 3 or port.ragged or len(markers) != 1:
        raise Error(
            f"{CONTRASTIVE}: expected {port.name} to be a vector for each row, or for each step "
            f"with one mask or lengths among the inputs, got {port}"
        )
    role, given = markers[0], prediction.inputs[side + markers[0].port.name]
    real = real_in_graph(op, role, given, size(op, y, 1))
    real = shaped(op.Unsqueeze(real, [2]), [None, None, 1])
    total = op.ReduceSum(shaped(op.Where(real, y, 0.0), dims(y)), [1], keepdims=0)
    steps = op.ReduceSum(op.Cast(real, to=FLOAT), [1], keepdims=0)
    return shaped(op.Div(total, op.Max(steps, 1.0)), [None, dims(y)[2]])


def _marks_rows(role: Role) -> bool:
    return role.batch_axis == 0 and (role.kind == LENGTHS or len(role.port.shape or ()) == 2)


def _second_symbol(size: ir.SymbolicDim) -> str | None:
    return f"{_SECOND}{size}" if str(size).isidentifier() and size.value is not None else None


def _second_tree(tree: Tree) -> Tree:
    if isinstance(tree, Port):
        return dataclasses.replace(tree, name=_SECOND + tree.name)
    if isinstance(tree, Named):
        return Named.of(dict(zip(tree.names, map(_second_tree, tree), strict=True)), tree.is_tuple)
    return tree if isinstance(tree, Fixed) else tuple(map(_second_tree, tree))
