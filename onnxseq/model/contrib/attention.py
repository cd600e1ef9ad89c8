"""Fused attention without a cache, as onnxruntime's CPU kernels compute it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import (
    INT64,
    Op,
    constant,
    count_to,
    dtype_of,
    rank,
    shaped,
    size,
    vector,
    zeros_like,
)
from onnxseq.model.contrib.table import spelling
from onnxseq.model.nodes import attribute, is_used, microsoft, operands

_KNOWN = {"num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"}
_OFF_AT_ZERO = {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"}


def _is_plain(node: ir.Node) -> bool:
    others = [entry for name, entry in node.attributes.items() if name not in _KNOWN]
    is_projecting = node.op_type == "Attention"
    caches = (*node.inputs[4:5], *node.inputs[6:]) if is_projecting else node.inputs[6:]
    ranks = [x and rank(x) for x in operands(node, 3)]
    return (
        all(entry.name in _OFF_AT_ZERO and not entry.value for entry in others)
        and not any(caches)
        and not any(map(is_used, node.outputs[1:]))
        and (
            is_projecting or ranks == [3, 3, 3] or (ranks == [3, 4, 4] and not operands(node, 4)[3])
        )
    )


@spelling(*microsoft("Attention"), when=_is_plain)
def _projecting(op: Op, node: ir.Node) -> list[ir.Value]:
    x, weights, bias, mask, _, added = operands(node, 6)
    joined = op.MatMul(x, weights)
    joined = shaped(op.Add(joined, bias) if bias else joined, [None] * 3)
    if widths := attribute(node, "qkv_hidden_sizes"):
        parts = op.Split(joined, list(widths), axis=-1, _outputs=3)
    else:
        parts = op.Split(joined, axis=-1, num_outputs=3, _outputs=3)
    return [_attend(op, node, [shaped(part, [None] * 3) for part in parts], mask, added)]


@spelling(*microsoft("MultiHeadAttention"), when=_is_plain)
def _multi_head(op: Op, node: ir.Node) -> list[ir.Value]:
    *parts, bias, mask, added = operands(node, 6)
    if bias is not None:
        widths = vector(op, *(size(op, part, -1) for part in parts))
        biases = op.Split(bias, widths, _outputs=3)
        pairs = zip(parts, biases, strict=True)
        parts = [shaped(op.Add(x, shaped(b, [None])), [None] * 3) for x, b in pairs]
    return [_attend(op, node, parts, mask, added)]


def _attend(op: Op, node: ir.Node, parts: list[ir.Value], mask: Any, added: Any) -> ir.Value:
    heads, dtype = attribute(node, "num_heads"), dtype_of(parts[0])

    def by_head(x: ir.Value) -> ir.Value:
        shape = vector(op, op.Shape(x, end=2), heads, op.Div(size(op, x, 2), heads))
        return op.Transpose(shaped(op.Reshape(x, shape), [None] * 4), perm=[0, 2, 1, 3])

    q, k, v = (x if rank(x) == 4 else by_head(x) for x in parts)
    if scale := attribute(node, "scale"):
        q = op.Mul(q, constant(op, scale, dtype))
    else:
        q = op.Div(q, op.Sqrt(op.Cast(size(op, q, 3), to=dtype)))
    scores = op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2]))
    keys, zero = count_to(op, size(op, k, 2)), constant(op, 0, dtype)
    if mask is not None:
        fill = constant(op, attribute(node, "mask_filter_value", -10000.0), dtype)
        scores = op.Add(scores, op.Where(_allowed(op, mask, keys, size(op, q)), zero, fill))
    if added is not None:
        scores = op.Add(scores, added)
    if attribute(node, "unidirectional"):
        is_later = op.Greater(keys, op.Unsqueeze(count_to(op, size(op, q, 2)), [1]))
        scores = op.Where(is_later, constant(op, np.finfo(dtype.numpy()).min, dtype), scores)
    mixed = op.Transpose(op.MatMul(op.Softmax(scores), v), perm=[0, 2, 1, 3])
    return op.Reshape(mixed, vector(op, op.Shape(mixed, end=2), op.Mul(size(op, v, 3), heads)))


def _allowed(op: Op, mask: ir.Value, keys: ir.Value, batch: ir.Value) -> ir.Value:
    """A vector holds each row's end, and then perhaps its start. Any other mask is of flags."""
    if rank(mask) > 1:
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2][: 4 - rank(mask)])
    bounds = op.Cast(op.Concat(mask, zeros_like(op, mask), axis=0), to=INT64)
    ends, starts = (
        op.Unsqueeze(op.Slice(bounds, op.Mul(batch, n), op.Mul(batch, n + 1)), [1, 2, 3])
        for n in (0, 1)
    )
    return shaped(op.And(op.Less(keys, ends), op.GreaterOrEqual(keys, starts)), [None, 1, 1, None])
