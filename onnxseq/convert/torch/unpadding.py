"""Moves the edges of a packed stretch outwards, past work that needs no padding."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.convert.torch.lowering import PLACEHOLDERS
from onnxseq.graph.building import Op, dims, rank, shaped
from onnxseq.model.editor import copy_of, editing, replace
from onnxseq.model.for_training import is_idle
from onnxseq.model.nodes import attribute, behind, kind


def widen_packed_stretches(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.domain == PLACEHOLDERS]:
        with editing(model, "widened") as op:
            if node.op_type == "FromPadded":
                _embed_real_steps(op, node)
            elif node.op_type == "ToPadded":
                _multiply_real_steps(op, node)


def _embed_real_steps(op: Op, unpad: ir.Node) -> None:
    """Cuts the padding from the ids, and not from their embeddings."""
    lookup, steps, between = _source_of(unpad), unpad.outputs[0], list[ir.Node]()
    while lookup is not None and _commutes(lookup):
        between.insert(0, lookup)
        lookup = _source_of(lookup)
    if lookup is None or kind(lookup) != "Gather" or attribute(lookup, "axis"):
        return
    table, ids = lookup.inputs
    if table is None or ids is None or ids.shape is None or ids.type is None or rank(ids) != 2:
        return
    if _swap(between):
        ids = _typed(op.Transpose(ids, perm=[1, 0]), ids, dims(ids)[::-1])
    real = _typed(copy_of(op, unpad, [ids, *unpad.inputs[1:]])[0], ids, dims(steps)[:1])
    rows = _typed(copy_of(op, lookup, [table, real])[0], steps, dims(steps))
    replace(op, unpad, [_dropped(op, rows, between)])


def _multiply_real_steps(op: Op, pad: ir.Node) -> None:
    """Rows of zeros stay zeros under a linear layer's product, so the padding can come after."""
    steps, padded = pad.inputs[0], pad.outputs[0]
    product, between = _only_user(padded), []
    while product is not None and _commutes(product):
        between.append(product)
        product = _only_user(product.outputs[0])
    if steps is None or product is None or product.op_type != "MatMul" or rank(padded) != 3:
        return
    weight, result = product.inputs[1], product.outputs[0]
    if weight is None or not _is_weight(weight) or result.shape is None or rank(result) != 3:
        return
    width = dims(result)[2]
    rows = _typed(op.MatMul(_dropped(op, steps, between), weight), result, [dims(steps)[0], width])
    moved = _typed(copy_of(op, pad, [rows, *pad.inputs[1:]])[0], result, [*dims(padded)[:2], width])
    replace(op, product, [op.Transpose(moved, perm=[1, 0, 2]) if _swap(between) else moved])


def _source_of(node: ir.Node) -> ir.Node | None:
    return None if (x := node.inputs[0]) is None else x.producer()


def _commutes(node: ir.Node) -> bool:
    """A swap of the batch and the steps, or a Dropout whose mask no other node shares."""
    if is_idle(node):
        readers = [user for user in node.outputs[0].consumers() if kind(user) != "Shape"]
        return len(readers) == 1 and not node.outputs[0].is_graph_output()
    return kind(node) == "Transpose" and list(attribute(node, "perm", ())) == [1, 0, 2]


def _swap(nodes: list[ir.Node]) -> bool:
    return sum(kind(node) == "Transpose" for node in nodes) % 2 == 1


def _dropped(op: Op, x: ir.Value, nodes: list[ir.Node]) -> ir.Value:
    for node in filter(is_idle, nodes):
        x = _typed(copy_of(op, node, [x, *node.inputs[1:]])[0], x, dims(x))
    return x


def _only_user(value: ir.Value) -> ir.Node | None:
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def _is_weight(value: ir.Value) -> bool:
    stored = behind(value, "Transpose")
    return stored.is_initializer() and rank(stored) == 2


def _typed(value: ir.Value, like: ir.Value, shape: list[int | ir.SymbolicDim]) -> ir.Value:
    value.type = like.type
    return shaped(value, shape)
