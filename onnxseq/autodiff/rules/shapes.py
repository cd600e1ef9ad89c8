"""Operators that rearrange a tensor in blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, constant_of, vjp
from onnxseq.autodiff.rules.broadcasting import sum_to
from onnxseq.autodiff.rules.indexing import by_positions
from onnxseq.graph.building import Op, dims, rank, reshape_like, size, vector, zeros_like


@vjp("Reshape", "Flatten", "Squeeze", "Unsqueeze", inputs=(0,), knows=("allowzero", "axis"))
def reshape(op: Op, dy: Value, x: Value, *_: Value) -> Gradients:
    return (reshape_like(op, dy, x),)


@vjp("Transpose")
def transpose(op: Op, dy: Value, x: Value, *, perm: Any = None) -> Gradients:
    return (op.Transpose(dy) if perm is None else op.Transpose(dy, perm=np.argsort(perm).tolist()),)


@vjp("Expand", inputs=(0,))
def expand(op: Op, dy: Value, x: Value, shape: Value, *, y: Value) -> Gradients:
    return (sum_to(op, dy, x, [dims(y)]),)


@vjp("Concat")
def concat(op: Op, dy: Value, *parts: Value, axis: int) -> Gradients:
    if len(parts) == 1:
        return (dy,)
    sizes = vector(op, *(size(op, part, axis) for part in parts))
    return op.Split(dy, sizes, axis=axis, _outputs=len(parts))


@vjp("Split", inputs=(0,), several_outputs=True, knows=("num_outputs",))
def split(op: Op, dy: Any, x: Value, *_: Value, y: Any, axis: int = 0) -> Gradients:
    parts = [zeros_like(op, part) if d is None else d for d, part in zip(dy, y, strict=True)]
    return (op.Concat(*parts, axis=axis),)


@vjp("Pad", inputs=(0, 2))
def pad(
    op: Op,
    dy: Value,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    y: Value,
    mode: str = "constant",
) -> Gradients:
    if mode != "constant":
        return by_positions(op, dy, x, pads, None, axes, y=y)
    dx = op.Pad(dy, op.Neg(pads), None, axes)
    dfill = op.Sub(op.ReduceSum(dy, keepdims=0), op.ReduceSum(dx, keepdims=0))
    return dx, None, fill and reshape_like(op, dfill, fill)


@vjp("Slice", inputs=(0,))
def take_slice(
    op: Op, dy: Value, x: Value, starts: Value, ends: Value, *rest: Value | None, y: Value
) -> Gradients:
    axes, steps = (*rest, None, None)[:2]
    known_axes, known_steps = constant_of(axes), constant_of(steps)
    is_block = steps is None or (known_steps is not None and (known_steps == 1).all())
    if known_axes is None or not is_block:
        return by_positions(op, dy, x, starts, ends, *rest, y=y)
    chosen = [axis % rank(x) for axis in known_axes.tolist()]
    sizes, kept = op.Gather(op.Shape(x), chosen), op.Gather(op.Shape(dy), chosen)
    starts = op.Cast(starts, to=ir.DataType.INT64)
    before = op.Where(op.Less(starts, 0), op.Max(op.Add(starts, sizes), 0), op.Min(starts, sizes))
    return (op.Pad(dy, vector(op, before, op.Sub(op.Sub(sizes, kept), before)), None, chosen),)


@vjp("Trilu", inputs=(0,))
def triangle(op: Op, dy: Value, x: Value, k: Value | None = None, *, upper: int = 1) -> Gradients:
    return (op.Trilu(dy, k, upper=upper),)


@vjp("ReverseSequence", inputs=(0,))
def reverse_sequence(
    op: Op, dy: Value, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Gradients:
    return (op.ReverseSequence(dy, lengths, batch_axis=batch_axis, time_axis=time_axis),)
