"""The domain `onnxseq.optimizer`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, dims, rank, shaped
from onnxseq.graph.definition import Operator, operator

Array = np.ndarray
_SHAPES = "four tensors of one shape, of rank 8 at most, and six factors"
_RANK = "x of rank 8 at most"


@operator("onnxseq.optimizer")
class AdamW(Operator):
    """One AdamW update, which the native kernel does in one pass over memory.

    `factors` holds `scale, beta1, beta2, step_size, epsilon, decay`, with the bias corrections
    folded in. The gradient is multiplied by `scale` and averaged into `mean` and `square`. The
    outputs are `weight * decay - step_size * mean / (sqrt(square) + epsilon)`, and the new `mean`
    and `square`.
    """

    dtypes = ("float32",)

    def label(self) -> str:
        return "AdamW"

    def reference(
        self, weight: Array, gradient: Array, mean: Array, square: Array, factors: Array
    ) -> tuple[Array, Array, Array]:
        alike = weight.shape == gradient.shape == mean.shape == square.shape
        self.expect(alike and weight.ndim <= 8 and factors.shape == (6,), _SHAPES)
        scale, beta1, beta2, step_size, epsilon, decay = factors
        mean = beta1 * mean + (1 - beta1) * (scale * gradient)
        square = beta2 * square + (1 - beta2) * (scale * gradient) ** 2
        return weight * decay - step_size * mean / (np.sqrt(square) + epsilon), mean, square

    def lower(
        self,
        op: Op,
        weight: ir.Value,
        gradient: ir.Value,
        mean: ir.Value,
        square: ir.Value,
        factors: ir.Value,
    ) -> tuple[ir.Value, ...]:
        scale, beta1, beta2, step_size, epsilon, decay = (op.Gather(factors, i) for i in range(6))
        g = op.Mul(gradient, scale)
        mean = op.Add(op.Mul(mean, beta1), op.Mul(g, op.Sub(1.0, beta1)))
        square = op.Add(op.Mul(square, beta2), op.Mul(op.Mul(g, op.Sub(1.0, beta2)), g))
        change = op.Div(op.Mul(mean, step_size), op.Add(op.Sqrt(square), epsilon))
        results = op.Sub(op.Mul(weight, decay), change), mean, square
        return tuple(shaped(result, dims(weight)) for result in results)


@operator("onnxseq.optimizer")
class SumOfSquares(Operator):
    """Of all elements, as one number: a gradient's share of the norm that is clipped."""

    dtypes = ("float32",)

    def label(self) -> str:
        return "SumOfSquares"

    def reference(self, x: Array) -> Array:
        self.expect(x.ndim <= 8, _RANK)
        return np.array(np.square(x, dtype=np.float64).sum(), x.dtype)

    def lower(self, op: Op, x: ir.Value) -> ir.Value:
        """As a matrix product, which is several times faster than ReduceSumSquare."""
        self.expect(rank(x) <= 8, _RANK)
        flat = op.Reshape(x, [-1])
        return shaped(op.MatMul(flat, flat), [])
