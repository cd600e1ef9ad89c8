"""The operators with float32 weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxseq.graph.definition import operator
from onnxseq.ops.dense.block import Block, Product

Array = np.ndarray


@operator("onnxseq.dense")
class Dense(Block):
    """`norm(activation(x @ W + B) + residual)`, along the last axis.

    `W` is `[inputs, outputs]`, or with `transposed`, `[outputs, inputs]`. `activation` is `none`,
    `gelu`, `gelu_tanh`, `relu` or `silu`. `residual` has as many rows as `x`, in any shape, and the
    result takes that shape. `norm` is `none`, or as for Norm. `x` has at most 8 axes.
    """

    activation: str = "none"
    transposed: bool = False
    norm: str = "none"
    epsilon: float = 1e-5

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


@operator("onnxseq.dense")
class FeedForward(Block):
    """`norm(hidden @ W_down + B_down + residual)`, and otherwise as Dense.

    `hidden` is `activation(x @ W_up + B_up)`. With a gate, it is
    `activation(x @ W_gate + B_gate) * (x @ W_up + B_up)`.
    """

    activation: str = "none"
    transposed: bool = False
    norm: str = "none"
    epsilon: float = 1e-5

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
class Projections(Block):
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
class Norm(Block):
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
