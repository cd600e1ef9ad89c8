"""Arithmetic and activations."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, constant_of, vjp
from onnxseq.autodiff.rules.broadcasting import unbroadcast
from onnxseq.graph.building import Op, cast, constant, dtype_of
from onnxseq.ops.dense.functions import SLOPES


def _square(op: Op, x: Value) -> Value:
    return op.Mul(x, x)


def _where(op: Op, condition: Value, dy: Value) -> Value:
    return op.Where(condition, dy, 0.0)


# Each is the input's gradient, from (op, dy, x, y).
_UNARY: dict[str, Any] = {
    "Identity": lambda op, dy, x, y: dy,
    "Neg": lambda op, dy, x, y: op.Neg(dy),
    "Abs": lambda op, dy, x, y: op.Mul(dy, op.Sign(x)),
    "Reciprocal": lambda op, dy, x, y: op.Neg(op.Mul(dy, _square(op, y))),
    "Sqrt": lambda op, dy, x, y: op.Div(dy, op.Add(y, y)),
    "Exp": lambda op, dy, x, y: op.Mul(dy, y),
    "Log": lambda op, dy, x, y: op.Div(dy, x),
    "Sin": lambda op, dy, x, y: op.Mul(dy, op.Cos(x)),
    "Cos": lambda op, dy, x, y: op.Neg(op.Mul(dy, op.Sin(x))),
    "Tan": lambda op, dy, x, y: op.Mul(dy, op.Add(_square(op, y), 1.0)),
    "Asin": lambda op, dy, x, y: op.Div(dy, op.Cos(y)),
    "Acos": lambda op, dy, x, y: op.Neg(op.Div(dy, op.Sin(y))),
    "Atan": lambda op, dy, x, y: op.Div(dy, op.Add(_square(op, x), 1.0)),
    "Sinh": lambda op, dy, x, y: op.Mul(dy, op.Cosh(x)),
    "Cosh": lambda op, dy, x, y: op.Mul(dy, op.Sinh(x)),
    "Asinh": lambda op, dy, x, y: op.Div(dy, op.Cosh(y)),
    "Acosh": lambda op, dy, x, y: op.Div(dy, op.Sinh(y)),
    "Atanh": lambda op, dy, x, y: op.Div(dy, op.Sub(1.0, _square(op, x))),
    "Tanh": lambda op, dy, x, y: op.Mul(dy, op.Sub(1.0, _square(op, y))),
    "Sigmoid": lambda op, dy, x, y: op.Mul(dy, op.Mul(y, op.Sub(1.0, y))),
    "Relu": lambda op, dy, x, y: _where(op, op.Greater(y, 0.0), dy),
    "Softplus": lambda op, dy, x, y: op.Mul(dy, op.Sigmoid(x)),
    "Softsign": lambda op, dy, x, y: op.Div(dy, _square(op, op.Add(op.Abs(x), 1.0))),
    "Erf": lambda op, dy, x, y: op.Mul(
        dy, op.Mul(op.Exp(op.Neg(_square(op, x))), 2 / math.sqrt(math.pi))
    ),
}


def _register_unary(name: str) -> None:
    @vjp(name)
    def unary(op: Op, dy: Value, x: Value, *, y: Value) -> Gradients:
        return (_UNARY[name](op, dy, x, y),)


for _name in _UNARY:
    _register_unary(_name)


@vjp("Gelu")
def gelu(op: Op, dy: Value, x: Value, *, approximate: str = "none") -> Gradients:
    return (op.Mul(dy, SLOPES["gelu_tanh" if approximate == "tanh" else "gelu"].lower(op, x)),)


@vjp("Mish")
def mish(op: Op, dy: Value, x: Value) -> Gradients:
    t = op.Tanh(op.Softplus(x))
    return (op.Mul(dy, op.Add(t, op.Mul(op.Mul(x, op.Sigmoid(x)), op.Sub(1.0, _square(op, t))))),)


@vjp("LeakyRelu")
def leaky_relu(op: Op, dy: Value, x: Value, *, alpha: float = 0.01) -> Gradients:
    return (op.Where(op.Greater(x, 0.0), dy, op.Mul(dy, alpha)),)


@vjp("ThresholdedRelu")
def thresholded_relu(op: Op, dy: Value, x: Value, *, alpha: float = 1.0) -> Gradients:
    return (_where(op, op.Greater(x, alpha), dy),)


@vjp("Shrink", knows=("bias",))
def shrink(op: Op, dy: Value, x: Value, *, lambd: float = 0.5) -> Gradients:
    return (_where(op, op.Greater(op.Abs(x), lambd), dy),)


@vjp("Elu")
def elu(op: Op, dy: Value, x: Value, *, y: Value, alpha: float = 1.0) -> Gradients:
    return (op.Where(op.Greater(x, 0.0), dy, op.Mul(dy, op.Add(y, alpha))),)


@vjp("Celu")
def celu(op: Op, dy: Value, x: Value, *, y: Value, alpha: float = 1.0) -> Gradients:
    return (op.Where(op.Greater(x, 0.0), dy, op.Mul(dy, op.Add(op.Div(y, alpha), 1.0))),)


@vjp("Selu")
def selu(
    op: Op, dy: Value, x: Value, *, y: Value, alpha: float = 1.67326319, gamma: float = 1.05070102
) -> Gradients:
    return (op.Mul(dy, op.Where(op.Greater(x, 0.0), gamma, op.Add(y, alpha * gamma))),)


@vjp("HardSigmoid", knows=("beta",))
def hard_sigmoid(op: Op, dy: Value, x: Value, *, y: Value, alpha: float = 0.2) -> Gradients:
    return (_where(op, op.And(op.Greater(y, 0.0), op.Less(y, 1.0)), op.Mul(dy, alpha)),)


@vjp("HardSwish")
def hard_swish(op: Op, dy: Value, x: Value) -> Gradients:
    slope = op.Where(op.Less(x, 3.0), op.Add(op.Div(x, 3.0), 0.5), 1.0)
    return (_where(op, op.Greater(x, -3.0), op.Mul(dy, slope)),)


@vjp("PRelu")
def prelu(op: Op, dy: Value, x: Value, slope: Value) -> Gradients:
    dslope = unbroadcast(op, op.Mul(dy, op.Min(x, 0.0)), slope, x)
    return op.Where(op.Greater(x, 0.0), dy, op.Mul(dy, slope)), dslope


@vjp("Clip")
def clip(op: Op, dy: Value, x: Value, low: Any = None, high: Any = None, *, y: Value) -> Gradients:
    passed = op.Equal(x, y)
    held = op.Where(passed, 0.0, dy)
    at_high = constant(op, False) if high is None else op.Equal(y, high)
    dlow = low and unbroadcast(op, op.Where(at_high, 0.0, held), low, x)
    return (
        _where(op, passed, dy),
        dlow,
        high and unbroadcast(op, _where(op, at_high, held), high, x),
    )


@vjp("Add", "Sum")
def add(op: Op, dy: Value, *terms: Value) -> Gradients:
    return [unbroadcast(op, dy, x, *terms[:i], *terms[i + 1 :]) for i, x in enumerate(terms)]


@vjp("Mean")
def mean(op: Op, dy: Value, *terms: Value) -> Gradients:
    return add(op, op.Div(dy, float(len(terms))), *terms)


@vjp("Sub")
def sub(op: Op, dy: Value, a: Value, b: Value) -> Gradients:
    return unbroadcast(op, dy, a, b), op.Neg(unbroadcast(op, dy, b, a))


@vjp("Mul")
def mul(op: Op, dy: Value, a: Value, b: Value) -> Gradients:
    return unbroadcast(op, op.Mul(dy, b), a, b), unbroadcast(op, op.Mul(dy, a), b, a)


@vjp("Div")
def div(op: Op, dy: Value, a: Value, b: Value, *, y: Value) -> Gradients:
    share = op.Div(dy, b)
    return unbroadcast(op, share, a, b), op.Neg(unbroadcast(op, op.Mul(share, y), b, a))


@vjp("Pow")
def power(op: Op, dy: Value, a: Value, b: Value, *, y: Value) -> Gradients:
    exponent = cast(op, b, dtype_of(a))
    if (known := constant_of(b)) is not None and (known == 2).all():
        slope = op.Add(a, a)  # Exporters square this way, and a general power is slow.
    else:
        slope = op.Mul(exponent, op.Pow(a, op.Sub(exponent, 1.0)))
        slope = op.Where(op.Equal(exponent, 0.0), 0.0, slope)
    growth = op.Where(op.Equal(a, 0.0), 0.0, op.Mul(y, op.Log(a)))
    db = cast(op, unbroadcast(op, op.Mul(dy, growth), b, a), dtype_of(b))
    return unbroadcast(op, op.Mul(dy, slope), a, b), db


@vjp("Max", "Min")
def extreme(op: Op, dy: Value, *terms: Value, y: Value) -> Gradients:
    """Ties share the gradient evenly."""
    wins = [op.Cast(op.Equal(x, y), to=dy.dtype) for x in terms]
    share = op.Div(dy, reduce(op.Add, wins))
    return [
        unbroadcast(op, op.Mul(share, win), x, *terms[:i], *terms[i + 1 :])
        for i, (x, win) in enumerate(zip(terms, wins, strict=True))
    ]


@vjp("Where")
def where(op: Op, dy: Value, condition: Value, a: Value, b: Value) -> Gradients:
    da = unbroadcast(op, _where(op, condition, dy), a, b, condition)
    return None, da, unbroadcast(op, op.Where(condition, 0.0, dy), b, a, condition)


@vjp("Cast", "CastLike", inputs=(0,), knows=("to", "saturate"))
def change_type(op: Op, dy: Value, x: Value, *_: Value) -> Gradients:
    return (cast(op, dy, dtype_of(x)),)


@vjp("Dropout", inputs=(0,), knows=("seed",))
def dropout(
    op: Op, dy: Value, x: Value, ratio: Any = None, training: Any = None, *, y: Value
) -> Gradients:
    if training is None:
        return (dy,)
    node: Any = y.producer()
    node.resize_outputs(2)
    mask = node.outputs[1]
    mask.name, mask.dtype, mask.shape = mask.name or f"{y.name}/mask", ir.DataType.BOOL, x.shape
    kept = 0.5 if ratio is None else op.Sub(1.0, cast(op, ratio, dtype_of(x)))
    return (op.Where(training, _where(op, mask, op.Div(dy, kept)), dy),)
