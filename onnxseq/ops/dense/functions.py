"""The activations and the norms, each in numpy and in standard operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, constant, full, rank, vector

Array = np.ndarray
NORMS = ("layer", "rms")
_erfc = np.frompyfunc(math.erfc, 1, 1)


class Activation(NamedTuple):
    reference: Callable[[Array], Array]
    lower: Callable[[Op, ir.Value], ir.Value]


def _gelu_tanh(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


ACTIVATIONS = {
    "none": Activation(lambda x: x, lambda op, x: x),
    "gelu": Activation(
        lambda x: x / 2 * _erfc(x / -math.sqrt(2)).astype(np.float64), lambda op, x: op.Gelu(x)
    ),
    "gelu_tanh": Activation(_gelu_tanh, lambda op, x: op.Gelu(x, approximate="tanh")),
    "relu": Activation(lambda x: np.maximum(x, 0), lambda op, x: op.Relu(x)),
    "silu": Activation(lambda x: x / (1 + np.exp(-x)), lambda op, x: op.Mul(x, op.Sigmoid(x))),
}


def normalised(
    x: Array, norm: str, epsilon: float, scale: Array | None, bias: Array | None
) -> Array:
    if norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)
    return x * (1 if scale is None else scale) + (0 if bias is None else bias)


def normalise(
    op: Op, x: ir.Value, norm: str, epsilon: float, scale: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    if norm == "layer":
        if scale is None:
            scale = full(op, op.Shape(x, start=-1), 1, FLOAT)
        return op.LayerNormalization(x, scale, bias, epsilon=epsilon)
    # As onnxruntime expects it, to run it as one node. An empty tensor has no negative axes there.
    square = op.ReduceMean(op.Pow(x, 2.0), vector(op, rank(x) - 1), keepdims=1)
    y = op.Div(x, op.Sqrt(op.Add(square, constant(op, epsilon, FLOAT))))
    y = y if scale is None else op.Mul(y, scale)
    return y if bias is None else op.Add(y, bias)
