"""Spells out the nodes of onnxruntime's that hide a lookup, a product or a part of an attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.graph.building import Op, constant, count_to, full, rank, size
from onnxseq.model.editor import editing, name_after, replace
from onnxseq.model.nodes import attribute, kind, microsoft, operands

INT32 = ir.DataType.INT32
_PRODUCTS = ("FusedMatMul", "TransposeMatMul")
Spelling = Callable[[Op, ir.Node], Sequence[ir.Value]]
_spellings: dict[str, Spelling] = {}


def has_contrib(model: onnx.ModelProto) -> bool:
    return any(f"{node.domain}::{node.op_type}" in _spellings for node in model.graph.node)


def spell_out(model: ir.Model, learn: Callable[[], Facts]) -> None:
    """`learn` runs the model, for the few spellings that need a rank or a type."""
    nodes = [node for node in model.graph if kind(node) in _spellings]
    if ranked := [node for node in nodes if node.op_type in (*_PRODUCTS, "QLinearSoftmax")]:
        facts = learn()
        for x in (x for node in ranked for x in operands(node, 2)):
            x.dtype, x.shape = facts.dtype(x), ir.Shape(map(fixed, facts.dims(x)))
    with editing(model, "spelled") as op:
        for node in filter(_is_known, nodes):
            replace(op, node, _spellings[kind(node)](op, node))


def _spelling(*names: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _spellings.update(dict.fromkeys(microsoft(*names), spelling))
        return spelling

    return register


def _is_known(node: ir.Node) -> bool:
    if node.op_type == "FusedGemm":
        return bool(onnx.defs.has(attribute(node, "activation", "")))
    # Before opset 13, a softmax covered every axis from its own on.
    is_old = node.op_type == "QLinearSoftmax" and attribute(node, "opset", 13) < 13
    return not is_old or attribute(node, "axis", -1) in (-1, rank(operands(node, 1)[0]) - 1)


@_spelling(*_PRODUCTS)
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


@_spelling("FusedGemm")
def _activated_product(op: Op, node: ir.Node) -> list[ir.Value]:
    given = {name: entry.value for name, entry in node.attributes.items()}
    function = getattr(op, given.pop("activation"))
    settings = {n.removeprefix("activation_"): given.pop(n) for n in list(given) if "_" in n}
    name_after(y := op.Gemm(*node.inputs, **given), node)
    return [function(y, **settings)]


@_spelling("EmbedLayerNormalization")
def _embedding(op: Op, node: ir.Node) -> list[ir.Value]:
    ids, segments, *tables, scale, bias, mask, positions = operands(node, 9)
    rows = _lookups(op, tables, ids, positions, segments)
    return _normalised_sum(op, node, list(filter(None, rows)), scale, bias, mask)


@_spelling("QEmbedLayerNormalization")
def _quantised_embedding(op: Op, node: ir.Node) -> list[ir.Value]:
    ids, segments, *tables, scale, bias, mask = operands(node, 8)
    whole = [*_lookups(op, tables, ids, None, segments), scale, bias]
    steps, zeros = node.inputs[8:13], node.inputs[13:]
    *rows, scale, bias = (
        op.DequantizeLinear(*parts) for parts in zip(whole, steps, zeros, strict=True) if parts[0]
    )
    return _normalised_sum(op, node, rows, scale, bias, mask)


def _lookups(
    op: Op, tables: Sequence[Any], ids: ir.Value, positions: Any, segments: Any
) -> list[ir.Value | None]:
    indices = (ids, positions or count_to(op, size(op, ids, 1)), segments)
    return [x and op.Gather(table, x) for table, x in zip(tables, indices, strict=True)]


def _normalised_sum(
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


@_spelling("QLinearAdd", "QLinearMul", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax")
@_spelling("QLinearWhere")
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
