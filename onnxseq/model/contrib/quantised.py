"""Quantised nodes, as float ones between quantisers."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import Op, constant, rank
from onnxseq.model.contrib.layers import INT32, lookups, normalised_sum
from onnxseq.model.contrib.table import spelling
from onnxseq.model.editor import name_after
from onnxseq.model.nodes import attribute, microsoft, operands


@spelling(*microsoft("QEmbedLayerNormalization"))
def _quantised_embedding(op: Op, node: ir.Node) -> list[ir.Value]:
    ids, segments, *tables, scale, bias, mask = operands(node, 8)
    whole = [*lookups(op, tables, ids, None, segments), scale, bias]
    steps, zeros = node.inputs[8:13], node.inputs[13:]
    *rows, scale, bias = (
        op.DequantizeLinear(*parts) for parts in zip(whole, steps, zeros, strict=True) if parts[0]
    )
    return normalised_sum(op, node, rows, scale, bias, mask)


def _is_along_one_axis(node: ir.Node) -> bool:
    """Before opset 13, a softmax covered every axis from its own on."""
    is_old = attribute(node, "opset", 13) < 13
    return not is_old or attribute(node, "axis", -1) in (-1, rank(operands(node, 1)[0]) - 1)


@spelling(*microsoft("QLinearAdd", "QLinearMul", "QLinearLeakyRelu", "QLinearSigmoid"))
@spelling(*microsoft("QLinearWhere"))
@spelling(*microsoft("QLinearSoftmax"), when=_is_along_one_axis)
def _between_quantisers(op: Op, node: ir.Node) -> list[ir.Value]:
    """onnxruntime joins these again when it loads the model."""
    name = node.op_type.removeprefix("QLinear")
    flags = list(node.inputs[: name == "Where"])
    count = 2 if name in ("Add", "Mul", "Where") else 1
    *given, scale, zero = operands(node, len(flags) + 3 * count + 2)[len(flags) :]
    floats = [op.DequantizeLinear(*given[3 * i : 3 * i + 3]) for i in range(count)]
    settings = {key: entry.value for key, entry in node.attributes.items() if key != "opset"}
    name_after(y := getattr(op, name)(*flags, *floats, **settings), node)
    return [op.QuantizeLinear(y, scale, zero or op.CastLike(constant(op, 0, INT32), given[0]))]
