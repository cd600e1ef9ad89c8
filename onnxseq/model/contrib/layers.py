"""Fused products, activations, embeddings and norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, constant, count_to, full, rank, size
from onnxseq.model.contrib.table import spelling
from onnxseq.model.editor import name_after
from onnxseq.model.nodes import attribute, is_used, kind, microsoft, operands

INT32 = ir.DataType.INT32
GELUS = microsoft("Gelu", "BiasGelu", "FastGelu")
SKIP_NORMS = microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


@spelling(*GELUS)
def _gelu(op: Op, node: ir.Node) -> list[ir.Value]:
    x, bias = operands(node, 2)
    form = "tanh" if node.op_type == "FastGelu" else "none"
    return [op.Gelu(op.Add(x, bias) if bias else x, approximate=form)]


@spelling(*microsoft("QuickGelu"))
def _swish(op: Op, node: ir.Node) -> list[ir.Value]:
    (x,) = operands(node, 1)
    return [
        op.Mul(x, op.Sigmoid(op.Mul(x, constant(op, attribute(node, "alpha", 1.702), x.dtype))))
    ]


@spelling("SimplifiedLayerNormalization", when=lambda node: not any(map(is_used, node.outputs[1:])))
def _rms(op: Op, node: ir.Node) -> list[ir.Value]:
    x, scale = operands(node, 2)
    axes = list(range(attribute(node, "axis", -1) % rank(x), rank(x)))
    return [_rms_norm(op, x, scale, axes, attribute(node, "epsilon", 1e-5))]


@spelling(*SKIP_NORMS, when=lambda node: not any(map(is_used, node.outputs[1:3])))
def _skip_norm(op: Op, node: ir.Node) -> list[ir.Value]:
    x, skip, scale, *rest = operands(node, 5)
    is_rms, epsilon = "Simplified" in node.op_type, attribute(node, "epsilon", 1e-12)
    if bias := rest[0 if is_rms else 1]:
        # The bias goes with whichever of the two is the product.
        x, skip = (x, skip) if kind(x.producer()) == "MatMul" else (skip, x)
        x = op.Add(x, bias)
    total = op.Add(x, skip)
    if is_rms:
        y = _rms_norm(op, total, scale, [-1], epsilon)
    else:
        y = op.LayerNormalization(total, scale, rest[0], epsilon=epsilon)
    return [y, y, y, total]  # Nothing reads the two between.


def _rms_norm(op: Op, x: ir.Value, scale: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    square = op.ReduceMean(op.Mul(x, x), axes, keepdims=1)
    spread = op.Add(square, constant(op, epsilon, x.dtype or FLOAT))
    return op.Mul(op.Div(x, op.Sqrt(spread)), scale)


@spelling(*microsoft("FusedMatMul", "TransposeMatMul"))
def _product(op: Op, node: ir.Node) -> list[ir.Value]:
    def operand(x: ir.Value, side: str) -> ir.Value:
        moves_batch, swaps = attribute(node, f"transBatch{side}"), attribute(node, f"trans{side}")
        if not (moves_batch or swaps) or rank(x) < 2:
            return x
        axes = list(range(rank(x)))
        axes = [*axes[1:-1], 0, axes[-1]] if moves_batch else axes
        return op.Transpose(x, perm=[*axes[:-2], axes[-1], axes[-2]] if swaps else axes)

    a, b = operands(node, 2)
    name_after(y := op.MatMul(operand(a, "A"), operand(b, "B")), node)
    if (alpha := attribute(node, "alpha", 1)) == 1:
        return [y]
    return [op.Mul(y, constant(op, alpha, a.dtype))]


@spelling(
    *microsoft("FusedGemm"), when=lambda node: onnx.defs.has(attribute(node, "activation", ""))
)
def _activated_product(op: Op, node: ir.Node) -> list[ir.Value]:
    given = {name: entry.value for name, entry in node.attributes.items()}
    function = getattr(op, given.pop("activation"))
    settings = {n.removeprefix("activation_"): given.pop(n) for n in list(given) if "_" in n}
    name_after(y := op.Gemm(*node.inputs, **given), node)
    return [function(y, **settings)]


@spelling(*microsoft("EmbedLayerNormalization"))
def _embedding(op: Op, node: ir.Node) -> list[ir.Value]:
    ids, segments, *tables, scale, bias, mask, positions = operands(node, 9)
    rows = lookups(op, tables, ids, positions, segments)
    return normalised_sum(op, node, list(filter(None, rows)), scale, bias, mask)


def lookups(
    op: Op, tables: Sequence[Any], ids: ir.Value, positions: Any, segments: Any
) -> list[ir.Value | None]:
    indices = (ids, positions or count_to(op, size(op, ids, 1)), segments)
    return [x and op.Gather(table, x) for table, x in zip(tables, indices, strict=True)]


def normalised_sum(
    op: Op, node: ir.Node, rows: Sequence[ir.Value], scale: ir.Value, bias: ir.Value, mask: Any
) -> list[ir.Value]:
    """The second result counts the ones of each row of the mask, wherever they are."""
    total = rows[0]
    for other in rows[1:]:
        total = op.Add(total, other)
    y = op.LayerNormalization(total, scale, bias, epsilon=attribute(node, "epsilon", 1e-12))
    name_after(y, node)
    if mask is None:
        return [y, full(op, size(op, operands(node, 1)[0]), 0, INT32), total]
    ones = op.Cast(op.Equal(mask, constant(op, 1, INT32)), to=INT32)
    return [y, op.ReduceSum(ones, [1], keepdims=0), total]
