"""The activations, the norms and their slopes, each in numpy and in standard operators."""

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


class Function(NamedTuple):
    reference: Callable[[Array], Array]
    lower: Callable[[Op, ir.Value], ir.Value]


def _gelu_tanh(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


ACTIVATIONS = {
    "none": Function(lambda x: x, lambda op, x: x),
    "gelu": Function(
        lambda x: x / 2 * np.asarray(_erfc(x / -math.sqrt(2)), np.float64), lambda op, x: op.Gelu(x)
    ),
    "gelu_tanh": Function(_gelu_tanh, lambda op, x: op.Gelu(x, approximate="tanh")),
    "relu": Function(lambda x: np.maximum(x, 0), lambda op, x: op.Relu(x)),
    "silu": Function(lambda x: x / (1 + np.exp(-x)), lambda op, x: op.Mul(x, op.Sigmoid(x))),
}


def _gelu_tanh_slope(x: Array) -> Array:
    t = np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    return (1 + t + x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)) / 2


def _gelu_slope(x: Array) -> Array:
    below = np.asarray(_erfc(x / -math.sqrt(2)), np.float64) / 2
    return below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _silu_slope(x: Array) -> Array:
    gate = 1 / (1 + np.exp(-x))
    return gate * (1 + x * (1 - gate))


def _lower_gelu_tanh_slope(op: Op, x: ir.Value) -> ir.Value:
    scale, cubic, square = math.sqrt(2 / math.pi), 0.044715, op.Mul(x, x)
    t = op.Tanh(op.Mul(x, op.Add(op.Mul(square, scale * cubic), scale)))
    inner = op.Add(op.Mul(square, 1.5 * scale * cubic), 0.5 * scale)
    return _slope_of_gated(op, x, t, op.Mul(op.Sub(1.0, op.Mul(t, t)), inner))


def _lower_gelu_slope(op: Op, x: ir.Value) -> ir.Value:
    density = op.Mul(op.Exp(op.Mul(op.Mul(x, x), -0.5)), 1 / math.sqrt(2 * math.pi))
    return _slope_of_gated(op, x, op.Erf(op.Mul(x, math.sqrt(0.5))), density)


def _slope_of_gated(op: Op, x: ir.Value, t: ir.Value, density: ir.Value) -> ir.Value:
    """Of `x * (1 + t) / 2`."""
    return op.Add(op.Add(op.Mul(t, 0.5), 0.5), op.Mul(x, density))


def _lower_silu_slope(op: Op, x: ir.Value) -> ir.Value:
    gate = op.Sigmoid(x)
    return op.Mul(gate, op.Add(op.Mul(x, op.Sub(1.0, gate)), 1.0))


SLOPES = {
    "none": Function(np.ones_like, lambda op, x: constant(op, 1, FLOAT)),
    "gelu": Function(_gelu_slope, _lower_gelu_slope),
    "gelu_tanh": Function(_gelu_tanh_slope, _lower_gelu_tanh_slope),
    "relu": Function(lambda x: x > 0, lambda op, x: op.Cast(op.Greater(x, 0.0), to=FLOAT)),
    "silu": Function(_silu_slope, _lower_silu_slope),
}


def standardise_backward(
    op: Op, dz: ir.Value, x: ir.Value, axes: list[int], epsilon: float, centres: bool = True
) -> tuple[ir.Value, ir.Value]:
    """For z = (x - mean) / deviation over `axes`: the gradient of x, and z."""
    centred = op.Sub(x, op.ReduceMean(x, axes)) if centres else x
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), axes), epsilon))
    z = op.Div(centred, deviation)
    along_z = op.Mul(z, op.ReduceMean(op.Mul(dz, z), axes))
    dz = op.Sub(dz, op.ReduceMean(dz, axes)) if centres else dz
    return op.Div(op.Sub(dz, along_z), deviation), z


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
