"""The operators that only training needs: an activation by itself, and the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import Op, dims, rank, scatter_add, shaped, size, vector, zeros_like
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.ops.dense.block import MOST_AXES, check_activation, check_norm
from onnxseq.ops.dense.functions import ACTIVATIONS, SLOPES, standardise_backward

Array = np.ndarray
_ALIKE = f"x of rank {MOST_AXES} at most, and any dy shaped like it"
_ROWS = f"dy and x with as many rows, of rank 1 to {MOST_AXES}, whose widths are those of W"
_GATHERED = "a table of rank 2, and in dy one such row for each index"
_WITHIN = "indices within the table"
_NORMED = (
    f"dy, x and any residual of one shape, of rank 1 to {MOST_AXES}, "
    "and a scale for each entry of a row"
)


class _Step(Operator):
    dtypes = ("float32",)

    def label(self) -> str:
        return type(self).__name__

    def _once_alike(self, op: Op, x: ir.Value, expected: str, *pairs: Any) -> ir.Value:
        """`x`, once each pair of shapes is known to be equal."""
        first, second = (op.Concat(*side, axis=0) for side in zip(*pairs, strict=True))
        return checks.guard_tensor(op, x, checks.differs(op, first, second), self.label(), expected)


class _Activating(_Step):
    activation: str

    def __post_init__(self) -> None:
        check_activation(self, self.activation)

    def label(self) -> str:
        return "Activation"


@operator("onnxseq.dense")
class Activation(_Activating):
    """The activation of Dense by itself, since its gradient needs what went in."""

    activation: str = "none"

    def reference(self, x: Array) -> Array:
        self.expect(x.ndim <= MOST_AXES, _ALIKE)
        return np.asarray(ACTIVATIONS[self.activation].reference(x.astype(np.float64)), x.dtype)

    def lower(self, op: Op, x: ir.Value) -> ir.Value:
        self.expect(rank(x) <= MOST_AXES, _ALIKE)
        return ACTIVATIONS[self.activation].lower(op, x)

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value) -> ir.Value:
        return emit(op, ActivationGrad(self.activation), dy, x)


@operator("onnxseq.dense")
class ActivationGrad(_Activating):
    """`dy` times the activation's slope at `x`."""

    activation: str = "none"

    trains_by_body = True

    def reference(self, dy: Array, x: Array) -> Array:
        self.expect(x.ndim <= MOST_AXES and dy.shape == x.shape, _ALIKE)
        return np.asarray(dy * SLOPES[self.activation].reference(x.astype(np.float64)), x.dtype)

    def lower(self, op: Op, dy: ir.Value, x: ir.Value) -> ir.Value:
        self.expect(rank(dy) == rank(x) <= MOST_AXES, _ALIKE)
        dy = self._once_alike(op, dy, _ALIKE, (op.Shape(dy), op.Shape(x)))
        return shaped(op.Mul(dy, SLOPES[self.activation].lower(op, x)), dims(x))


@operator("onnxseq.dense")
class DenseGrad(_Step):
    """The gradients of `x @ W + B` for `W` and `B`. Only the shape of `W` is read."""

    transposed: bool = False

    trains_by_body = True

    def reference(self, dy: Array, x: Array, W: Array) -> tuple[Array, Array]:
        self.expect(0 < dy.ndim <= MOST_AXES and 0 < x.ndim <= MOST_AXES, _ROWS)
        widths = (x.shape[-1], dy.shape[-1])
        self.expect(W.size and W.shape == (widths[::-1] if self.transposed else widths), _ROWS)
        rows, slopes = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (x, dy))
        self.expect(len(rows) == len(slopes), _ROWS)
        dW = slopes.T @ rows if self.transposed else rows.T @ slopes
        return dW.astype(W.dtype), slopes.sum(0).astype(W.dtype)

    def lower(self, op: Op, dy: ir.Value, x: ir.Value, W: ir.Value) -> tuple[ir.Value, ir.Value]:
        self.expect(all(0 < rank(a) <= MOST_AXES for a in (dy, x)) and rank(W) == 2, _ROWS)
        rows, slopes = (shaped(op.Flatten(a, axis=rank(a) - 1), [None, None]) for a in (x, dy))
        widths = [size(op, a, 1) for a in ((slopes, rows) if self.transposed else (rows, slopes))]
        pairs = (vector(op, *widths), op.Max(op.Shape(W), 1)), (size(op, rows), size(op, slopes))
        slopes = self._once_alike(op, slopes, _ROWS, *pairs)
        dW = op.Gemm(*((slopes, rows) if self.transposed else (rows, slopes)), transA=1)
        dB = op.ReduceSum(slopes, [0], keepdims=0)
        return shaped(dW, dims(W)), shaped(dB, [dims(W)[not self.transposed]])


@operator("onnxseq.dense")
class NormGrad(_Step):
    """The gradients of Norm for `x`, which is also the residual's, for its scale and its bias."""

    norm: str = "layer"
    epsilon: float = 1e-5

    trains_by_body = True

    def __post_init__(self) -> None:
        check_norm(self, self.norm, "layer", self.epsilon)

    def reference(
        self, dy: Array, x: Array, norm_scale: Array, residual: Array | None = None
    ) -> tuple[Array, ...]:
        is_alike = dy.shape == x.shape and (residual is None or residual.shape == x.shape)
        is_scaled = norm_scale.size and norm_scale.shape == x.shape[-1:]
        self.expect(is_alike and is_scaled and 0 < x.ndim <= MOST_AXES, _NORMED)
        width = x.shape[-1]
        rows = (x.astype(np.float64) + (0 if residual is None else residual)).reshape(-1, width)
        slopes = dy.reshape(-1, width).astype(np.float64)
        if self.norm == "layer":
            rows = rows - rows.mean(1, keepdims=True)
        deviation = np.sqrt(np.mean(rows * rows, 1, keepdims=True) + self.epsilon)
        z, dz = rows / deviation, slopes * norm_scale
        dx = (dz - z * np.mean(dz * z, 1, keepdims=True)) / deviation
        if self.norm == "layer":
            dx = dx - dx.mean(1, keepdims=True)
        results = dx.reshape(x.shape), (slopes * z).sum(0), slopes.sum(0)
        return tuple(result.astype(x.dtype) for result in results)

    def lower(
        self, op: Op, dy: ir.Value, x: ir.Value, scale: ir.Value, residual: ir.Value | None = None
    ) -> tuple[ir.Value, ...]:
        given, last = [a for a in (x, residual) if a is not None], rank(dy) - 1
        is_alike = all(rank(a) == rank(dy) for a in given) and rank(scale) == 1
        self.expect(is_alike and 0 <= last < MOST_AXES, _NORMED)
        pairs = [(op.Shape(a), op.Shape(dy)) for a in given]
        pairs.append((op.Shape(scale), op.Max(size(op, dy, -1), 1)))
        dy = self._once_alike(op, dy, _NORMED, *pairs)
        total, centres = x if residual is None else op.Add(x, residual), self.norm == "layer"
        dx, z = standardise_backward(op, op.Mul(dy, scale), total, [last], self.epsilon, centres)
        sums = (
            op.ReduceSum(op.Flatten(a, axis=last), [0], keepdims=0) for a in (op.Mul(dy, z), dy)
        )
        return shaped(dx, dims(x)), *(shaped(a, dims(scale)) for a in sums)


@operator("onnxseq.dense")
class GatherGrad(_Step):
    """The gradient of a Gather from `table`: row `i` of `dy` adds at `indices[i]`."""

    trains_by_body = True

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        for dtype in dtypes[1:2]:
            self.expect(dtype in (None, "int64"), "indices of type int64", dtype)
        super().check_types([None if i == 1 else dtype for i, dtype in enumerate(dtypes)])

    def reference(self, dy: Array, indices: Array, table: Array) -> Array:
        has_ranks = indices.ndim == 1 and table.ndim == 2
        self.expect(has_ranks and dy.shape == (len(indices), table.shape[1]), _GATHERED)
        self.expect(((-len(table) <= indices) & (indices < len(table))).all(), _WITHIN)
        sums = np.zeros_like(table)
        np.add.at(sums, indices, dy)
        return sums

    def lower(self, op: Op, dy: ir.Value, indices: ir.Value, table: ir.Value) -> ir.Value:
        self.expect(rank(indices) == 1 and rank(dy) == rank(table) == 2, _GATHERED)
        expected, rows = vector(op, size(op, indices), size(op, table, 1)), size(op, table)
        dy = self._once_alike(op, dy, _GATHERED, (op.Shape(dy), expected))
        wrong = op.Or(op.Less(indices, op.Neg(rows)), op.GreaterOrEqual(indices, rows))
        indices = checks.guard(op, indices, wrong, self.label(), _WITHIN)
        return shaped(scatter_add(op, dy, indices, zeros_like(op, table)), dims(table))
