"""The operators with float32 weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, dims, full, reshape_like, shaped, size
from onnxseq.graph.definition import operator
from onnxseq.graph.emit import emit
from onnxseq.ops.dense.block import Block, Parts, Product
from onnxseq.ops.dense.gradients import Activation, DenseGrad, NormGrad
from onnxseq.ops.dropout import Draws

Array = np.ndarray


class FloatBlock(Block):
    """Training takes it apart, into a plain Dense for each product, an Activation and a Norm."""

    def for_training(self, op: Op, *values: Any) -> Any:
        return self._apart(op, self.parts(values), None)

    def with_dropout(self, op: Op, next_seed: Callable[[], ir.Value], *values: Any) -> Any:
        def drop(x: ir.Value, ratio: float) -> ir.Value:
            return Draws(ratio, next_seed()).applied(op, x)

        return self._apart(op, self.parts(values), drop)

    def _apart(self, op: Op, parts: Parts[Any], drop: Any) -> Any:
        self._check(parts)

        def affine(x: ir.Value, products: Sequence[Product[ir.Value]]) -> list[ir.Value]:
            return [emit(op, Dense(transposed=self.transposed), x, *p[:2]) for p in products]

        def activate(x: ir.Value) -> ir.Value:
            return x if self.activation == "none" else emit(op, Activation(self.activation), x)

        def multiply(a: ir.Value, b: ir.Value) -> ir.Value:
            return shaped(op.Mul(a, b), dims(a))

        y, *others = self._results(parts.x, parts.products, affine, activate, multiply, drop)
        if self.norm != "none":
            return emit(op, Norm(self.norm, self.epsilon), y, *parts[2:])
        if (residual := parts.residual) is not None:
            return shaped(op.Add(reshape_like(op, y, residual), residual), dims(residual))
        return (y, *others) if others else y


@operator("onnxseq.dense")
class Dense(FloatBlock):
    """`norm(activation(x @ W + B) + residual)`, along the last axis.

    `W` is `[inputs, outputs]`, or with `transposed`, `[outputs, inputs]`. `activation` is `none`,
    `gelu`, `gelu_tanh`, `relu` or `silu`. `residual` has as many rows as `x`, in any shape, and the
    result takes that shape. `norm` is `none`, or as for Norm. `x` has at most 8 axes.
    `dropout` stands for a Dropout of that ratio before the residual, which only training turns on.
    """

    activation: str = "none"
    transposed: bool = False
    norm: str = "none"
    epsilon: float = 1e-5
    dropout: float | None = None

    products = (Product("W", "B"),)

    def reference(
        self,
        x: Array,
        W: Array,
        B: Array | None = None,
        residual: Array | None = None,
        norm_scale: Array | None = None,
        norm_bias: Array | None = None,
    ) -> Any:
        return self.run(x, W, B, residual, norm_scale, norm_bias)

    def for_training(self, op: Op, *values: Any) -> Any:
        is_plain = self.activation == self.norm == "none" and not any(values[3:])
        return None if is_plain else super().for_training(op, *values)

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, W: ir.Value, *_: Any) -> Sequence[ir.Value]:
        """Of a plain one."""
        dx = emit(op, Dense(transposed=not self.transposed), dy, W)
        return dx, *emit(op, DenseGrad(self.transposed), dy, x, W)


@operator("onnxseq.dense")
class FeedForward(FloatBlock):
    """`norm(hidden @ W_down + B_down + residual)`, and otherwise as Dense.

    `hidden` is `activation(x @ W_up + B_up)`. With a gate, it is
    `activation(x @ W_gate + B_gate) * (x @ W_up + B_up)`. `hidden_dropout` is on `hidden`.
    """

    activation: str = "none"
    transposed: bool = False
    norm: str = "none"
    epsilon: float = 1e-5
    dropout: float | None = None
    hidden_dropout: float | None = None

    products = tuple(Product(f"W_{n}", f"B_{n}") for n in ("up", "down", "gate"))
    has_hidden = True

    def reference(
        self,
        x: Array,
        W_up: Array,
        W_down: Array,
        B_up: Array | None = None,
        B_down: Array | None = None,
        W_gate: Array | None = None,
        B_gate: Array | None = None,
        residual: Array | None = None,
        norm_scale: Array | None = None,
        norm_bias: Array | None = None,
    ) -> Any:
        return self.run(
            x, W_up, W_down, B_up, B_down, W_gate, B_gate, residual, norm_scale, norm_bias
        )


@operator("onnxseq.dense")
class Projections(FloatBlock):
    """`x @ W1 + B1`, `x @ W2 + B2`, and with `W3` a third: queries, keys and values in one pass."""

    transposed: bool = False

    products = tuple(Product(f"W{n}", f"B{n}") for n in "123")

    def reference(
        self,
        x: Array,
        W1: Array,
        W2: Array,
        B1: Array | None = None,
        B2: Array | None = None,
        W3: Array | None = None,
        B3: Array | None = None,
    ) -> Any:
        return self.run(x, W1, W2, B1, B2, W3, B3)


@operator("onnxseq.dense")
class Norm(FloatBlock):
    """Normalises `x + residual` along the last axis, then scales and shifts it.

    `rms` divides by `sqrt(mean of the squares + epsilon)`, and `layer` takes the mean off first.
    """

    norm: str = "layer"
    epsilon: float = 1e-5

    def reference(
        self,
        x: Array,
        residual: Array | None = None,
        norm_scale: Array | None = None,
        norm_bias: Array | None = None,
    ) -> Any:
        return self.run(x, residual, norm_scale, norm_bias)

    def for_training(self, op: Op, *values: Any) -> None:
        return None

    def vjp(self, op: Op, dy: ir.Value, *values: Any) -> Sequence[ir.Value]:
        x, _, residual, scale, _ = self.parts(values)
        scale = scale or shaped(full(op, size(op, x, -1), 1, FLOAT), dims(x)[-1:])
        rows = x if residual is None else reshape_like(op, x, residual)
        d_total, *d_weights = emit(op, NormGrad(self.norm, self.epsilon), dy, rows, scale, residual)
        return reshape_like(op, d_total, x), d_total, *d_weights
