"""Moves the edges of a packed stretch outwards, past work that needs no padding."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.convert.torch.lowering import PLACEHOLDERS
from onnxseq.graph.building import Op, dims, rank, shaped
from onnxseq.model.editor import copy_of, editing, replace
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
    lookup, steps = _source_of(unpad), unpad.outputs[0]
    swapped = lookup is not None and _swaps_batch_and_steps(lookup)
    if lookup is not None and swapped:
        lookup = _source_of(lookup)
    if lookup is None or kind(lookup) != "Gather" or attribute(lookup, "axis"):
        return
    table, ids = lookup.inputs
    if table is None or ids is None or ids.shape is None or ids.type is None or rank(ids) != 2:
        return
    if swapped:
        ids = _typed(op.Transpose(ids, perm=[1, 0]), ids, dims(ids)[::-1])
    real = _typed(copy_of(op, unpad, [ids, *unpad.inputs[1:]])[0], ids, dims(steps)[:1])
    replace(op, unpad, [op.Gather(table, real)])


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
    moved = _typed(copy_of(op, pad, [rows, *pad.inputs[1:]])[0], result, [*dims(padded)[:2], width])
    replace(op, product, [op.Transpose(moved, perm=[1, 0, 2]) if swapped else moved])


def _source_of(node: ir.Node) -> ir.Node | None:
    return None if (x := node.inputs[0]) is None else x.producer()


def _swaps_batch_and_steps(node: ir.Node) -> bool:
    return kind(node) == "Transpose" and list(attribute(node, "perm", ())) == [1, 0, 2]


def _only_user(value: ir.Value) -> ir.Node | None:
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def _is_weight(value: ir.Value) -> bool:
    stored = behind(value, "Transpose")
    return stored.is_initializer() and rank(stored) == 2


def _typed(value: ir.Value, like: ir.Value, shape: list[int | ir.SymbolicDim]) -> ir.Value:
    value.type = like.type
    return shaped(value, shape)
