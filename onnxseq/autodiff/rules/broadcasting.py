"""The gradient of broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxseq.graph.building import INT64, Dim, Op, constant, dims, reshape_like


def unbroadcast(op: Op, dy: ir.Value, like: ir.Value, *others: ir.Value | None) -> ir.Value:
    """Sums `dy` over the axes along which `like` was repeated to match `others`."""
    return sum_to(op, dy, like, [dims(other) for other in others if other is not None])


def sum_to(op: Op, dy: ir.Value, like: ir.Value, others: Sequence[Sequence[Dim]]) -> ir.Value:
    own = dims(like)
    extra = max(len(shape) for shape in (own, *others)) - len(own)
    certain, possible = list(range(extra)), []
    for axis, dim in enumerate(own):
        back = axis - len(own)
        rivals = [shape[back] for shape in others if len(shape) >= -back and shape[back] != 1]
        if rivals and dim == 1:
            certain.append(extra + axis)
        elif not isinstance(dim, int) and any(dim.value is None or dim != r for r in rivals):
            possible.append(axis)
    if not certain and not possible:
        return dy
    axes = constant(op, certain, INT64)
    if possible:  # Only a run shows whether these sizes are 1.
        are_one = op.Equal(op.Gather(op.Shape(like), possible), 1)
        found = op.Compress(
            constant(op, [extra + axis for axis in possible], INT64), are_one, axis=0
        )
        axes = op.Concat(axes, found, axis=0)
    return reshape_like(op, op.ReduceSum(dy, axes, keepdims=1, noop_with_empty_axes=1), like)
