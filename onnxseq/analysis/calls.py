"""Whether a user's own operator treats each position by itself, going by its body."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.model.nodes import ELEMENTWISE, attribute, kind, operands

_ALONG_AN_AXIS = ("Softmax", "LogSoftmax", "LayerNormalization", "LpNormalization")
_BODY = "body"


def note_bodies(model: ir.Model) -> None:
    for node in model.graph:
        if (function := model.functions.get(node.op_identifier())) is not None:
            node.meta[_BODY] = function


def works_on_last_axis(call: ir.Node, rank: int) -> bool:
    """Whether it is a call whose body, on tensors of this rank, touches no axis but the last."""
    body = call.meta.get(_BODY)
    return body is not None and all(_keeps_to_last_axis(node, rank) for node in body)


def _keeps_to_last_axis(node: ir.Node, rank: int) -> bool:
    name, last = kind(node), (-1, rank - 1)
    if name == "Constant":
        value = ir.convenience.get_const_tensor(node.outputs[0])
        return value is not None and all(size == 1 for size in value.shape.numpy()[:-1])
    if name.startswith("Reduce"):
        given = operands(node, 2)[1]
        axes = given and ir.convenience.get_const_tensor(given)
        is_last = axes is not None and axes.size == 1 and axes.numpy().item() in last
        return is_last and attribute(node, "keepdims", 1) == 1
    if name in _ALONG_AN_AXIS:
        return attribute(node, "axis", -1) in last
    return name in ELEMENTWISE or name in ("Identity", "CastLike")
