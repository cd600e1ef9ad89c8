"""Operators that pick elements. What is picked twice gets both gradients."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from onnxseq.autodiff.registry import Gradients, NoGradient, vjp
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    cast,
    constant,
    count_to,
    dims,
    dtype_of,
    rank,
    reshape_like,
    scatter_add,
    shaped,
    size,
    vector,
    zeros_like,
)
from onnxseq.graph.emit import emit
from onnxseq.model.for_training import padding_row
from onnxseq.ops.dense import GatherGrad


@vjp("GatherND", inputs=(0,), knows=("batch_dims",))
@vjp("Compress", "Tile", inputs=(0,), knows=("axis",))
@vjp("DepthToSpace", "SpaceToDepth", knows=("blocksize", "mode"))
def by_positions(op: Op, dy: Value, x: Value, *rest: Value | None, y: Value) -> Gradients:
    """Runs the node on each element's own position, to learn where every result came from."""
    node: Any = y.producer()
    positions = reshape_like(op, count_to(op, op.Size(x)), x)
    # Doubles hold any position exactly, and every one of these operators takes them.
    moved = getattr(op, node.op_type)(
        op.Cast(positions, to=DataType.DOUBLE), *rest, **node.attributes
    )
    return (scatter_flat(op, dy, op.Cast(moved, to=INT64), x),)


def scatter_flat(op: Op, dy: Value, positions: Value, x: Value) -> Value:
    """Adds each element of `dy` at its position in the flattened `x`."""
    flat, zeros = op.Reshape(dy, [-1]), op.Reshape(zeros_like(op, x), [-1])
    return reshape_like(
        op, op.ScatterElements(zeros, op.Reshape(positions, [-1]), flat, reduction="add"), x
    )


@vjp("Gather", inputs=(0,))
def gather(op: Op, dy: Value, x: Value, indices: Value, *, y: Any, axis: int = 0) -> Gradients:
    axis %= rank(x)
    flat = shaped(op.Reshape(cast(op, indices, INT64), [-1]), [None])
    shape = vector(op, op.Shape(x, end=axis), size(op, flat), op.Shape(x, start=axis + 1))
    rows = shaped(op.Reshape(dy, shape, allowzero=1), [*dims(x)[:axis], None, *dims(x)[axis + 1 :]])
    if (padding := padding_row(y.producer())) is not None:
        is_padding = op.Reshape(op.Equal(flat, padding), [-1, *[1] * (rank(x) - 1)])
        rows = shaped(op.Where(is_padding, constant(op, 0, dtype_of(x)), rows), dims(rows))
    # A model of standard operators gets gradients of standard operators.
    has_kernels = any(name.startswith("onnxseq.") for name in y.producer().graph.opset_imports)
    if has_kernels and axis == 0 and rank(x) == 2 and x.dtype == FLOAT:
        flat.dtype, rows.dtype = INT64, FLOAT
        return (emit(op, GatherGrad(), rows, flat, x),)
    return (scatter_add(op, rows, flat, zeros_like(op, x), axis),)


@vjp("GatherElements", inputs=(0,))
def gather_elements(op: Op, dy: Value, x: Value, indices: Value, *, axis: int = 0) -> Gradients:
    return (op.ScatterElements(zeros_like(op, x), indices, dy, axis=axis, reduction="add"),)


@vjp("TopK", inputs=(0,), several_outputs=True, knows=("largest", "sorted"))
def top_k(op: Op, dy: Any, x: Value, k: Value, *, y: Any, axis: int = -1) -> Gradients:
    return gather_elements(op, dy[0], x, y[1], axis=axis)


@vjp("ScatterElements", inputs=(0, 2))
def scatter_elements(
    op: Op,
    dy: Value,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Gradients:
    _expect_linear(reduction)
    cleared = op.ScatterElements(dy, indices, zeros_like(op, updates), axis=axis)
    return dy if reduction == "add" else cleared, None, op.GatherElements(dy, indices, axis=axis)


@vjp("ScatterND", inputs=(0, 2))
def scatter_nd(
    op: Op, dy: Value, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Gradients:
    _expect_linear(reduction)
    cleared = op.ScatterND(dy, indices, zeros_like(op, updates))
    return dy if reduction == "add" else cleared, None, op.GatherND(dy, indices)


def _expect_linear(reduction: str) -> None:
    if reduction not in ("none", "add"):
        raise NoGradient(f"the reduction {reduction} has no gradient rule")
