"""Moves the edges of a packed stretch outwards, past work that needs no padding."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.convert.torch.lowering import PLACEHOLDERS
from onnxseq.graph.building import Op, dims, rank, shaped


def widen_packed_stretches(op: Op, graph: ir.Graph) -> None:
    for node in [node for node in graph if node.domain == PLACEHOLDERS]:
        if node.op_type == "FromPadded":
            _embed_real_steps(op, node)
        elif node.op_type == "ToPadded":
            _multiply_real_steps(op, node)
    graph.sort()


def _embed_real_steps(op: Op, unpad: ir.Node) -> None:
    """Cuts the padding from the ids, and not from their embeddings."""
    lookup, steps = _source_of(unpad), unpad.outputs[0]
    swapped = lookup is not None and _swaps_batch_and_steps(lookup)
    if lookup is not None and swapped:
        lookup = _source_of(lookup)
    if lookup is None or lookup.op_type != "Gather" or lookup.attributes.get_int("axis"):
        return
    table, ids = lookup.inputs
    if table is None or ids is None or ids.shape is None or ids.type is None or rank(ids) != 2:
        return
    if swapped:
        ids = _typed(op.Transpose(ids, perm=[1, 0]), ids, dims(ids)[::-1])
    real = _typed(_again(unpad, ids), ids, dims(steps)[:1])
    _take_over(steps, op.Gather(table, real))


def _multiply_real_steps(op: Op, pad: ir.Node) -> None:
    """Rows of zeros stay zeros under a linear layer's product, so the padding can come after."""
    steps, padded = pad.inputs[0], pad.outputs[0]
    user = _only_user(padded)
    swapped = user is not None and _swaps_batch_and_steps(user)
    product = _only_user(user.outputs[0]) if user is not None and swapped else user
    if steps is None or product is None or product.op_type != "MatMul" or rank(padded) != 3:
        return
    weight, result = product.inputs[1], product.outputs[0]
    if weight is None or not _is_weight(weight) or result.shape is None or rank(result) != 3:
        return
    width = dims(result)[2]
    rows = _typed(op.MatMul(steps, weight), result, [dims(steps)[0], width])
    moved = _typed(_again(pad, rows), result, [*dims(padded)[:2], width])
    _take_over(result, op.Transpose(moved, perm=[1, 0, 2]) if swapped else moved)


def _source_of(node: ir.Node) -> ir.Node | None:
    return None if (x := node.inputs[0]) is None else x.producer()


def _swaps_batch_and_steps(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", ())) == [1, 0, 2]


def _only_user(value: ir.Value) -> ir.Node | None:
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def _is_weight(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Transpose":
        return _is_weight(node.inputs[0])
    return value is not None and value.is_initializer() and rank(value) == 2


def _again(node: ir.Node, x: ir.Value) -> ir.Value:
    """The same placeholder, on `x`."""
    copy = ir.node(node.op_type, [x, *node.inputs[1:]], domain=node.domain)
    node.append(copy)
    return copy.outputs[0]


def _typed(value: ir.Value, like: ir.Value, shape: list[int | ir.SymbolicDim]) -> ir.Value:
    value.type = like.type
    return shaped(value, shape)


def _take_over(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(_typed(new, old, dims(old)), replace_graph_outputs=True)
