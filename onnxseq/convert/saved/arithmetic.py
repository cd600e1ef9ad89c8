"""Classes without weights that compute: pointwise, along an axis, or over a table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.layer import SavedLayer, Slices, shared
from onnxseq.convert.saved.tables import tensors, whole
from onnxseq.graph.building import BOOL, FLOAT, cast, constant, dims, shaped
from onnxseq.nn.flow import Flow, Flows, Refusal


def pointwise(layer: SavedLayer, x: Flow, op_type: str, *numbers: float | np.ndarray) -> Flow:
    with np.errstate(over="ignore"):
        others = [constant(layer.op, number, x.dtype) for number in numbers]
    return x.holding(shaped(getattr(layer.op, op_type)(x.value, *others), dims(x.value)))


def _activation(ours: type[nn.Layer], layer: SavedLayer, x: Flows) -> Flows:
    return layer.use(ours, on=layer.tensor(x))


shared.update(
    {kind: partial(_activation, getattr(nn, kind)) for kind in ("Tanh", "Sigmoid", "ReLU")}
)


@shared.rule("Abs")
def absolute(layer: SavedLayer, x: Flows) -> Flows:
    return pointwise(layer, layer.floats(x), "Abs")


@shared.rule("AddConstant", "MulConstant")
def with_constant(layer: SavedLayer, x: Flows) -> Flows:
    x, number = layer.floats(x), layer.module.options.get("constant_scalar")
    if isinstance(number, np.ndarray) and number.strides == (number.itemsize,) and x.rank:
        layer.scope.expect_size(x.shape[-1], len(number), f"{len(number)} features")
    else:
        number = layer.module.number("constant_scalar")
    return pointwise(layer, x, layer.module.kind.removesuffix("Constant"), number)


@shared.rule("Dropout")
def dropout(layer: SavedLayer, x: Flows) -> Flows:
    if layer.module.flag("stochastic_inference"):
        raise Refusal("it drops at random even when evaluating, which is not supported")
    p = layer.module.number("p")
    y = layer.use(nn.Dropout, p, on=layer.tensor(x))
    return y if layer.module.flag("v2") else pointwise(layer, y, "Mul", 1 - p)


@shared.rule("SoftMax", "LogSoftMax")
def softmax(layer: SavedLayer, x: Flows) -> Flows:
    """On rank 3 and 4 the input is an image, and the classes are its planes."""
    x = layer.tensor(x)
    if not 1 <= x.rank <= 4 or layer.module.integer("pos", 1) != 1:
        raise Refusal(f"expected an input of rank 1 to 4, and no pos, got rank {x.rank}")
    layer.across(x, axis := 1 - x.rank % 2)
    return layer.use(nn.Softmax if layer.module.kind == "SoftMax" else nn.LogSoftmax, axis, on=x)


@shared.rule("Sum", "Mean", "Max", "Min")
def reduction(layer: SavedLayer, x: Flows) -> Flows:
    x, module = layer.floats(x), layer.module
    axis = layer.axis(x, module.integer("dimension", 1), module.integer("nInputDims", None))
    return reduce(layer, x, axis)


def reduce(layer: SavedLayer, x: Flow, axis: int) -> Flow:
    """Neither framework drops a tensor's only axis."""
    kind = "Mean" if layer.module.flag("sizeAverage") else layer.module.kind
    layer.across(x, axis)
    if kind == "Min":
        y = pointwise(layer, layer.use(nn.Max, axis, on=pointwise(layer, x, "Neg")), "Neg")
    else:
        y = layer.use({"Mean": nn.Mean, "Max": nn.Max}.get(kind, nn.Sum), axis, on=x)
    return (
        y if y.rank and layer.module.flag("squeeze", True) else sizes.with_axis(layer.op, y, axis)
    )


def combine(
    layer: SavedLayer, x: Flows, align: Callable[[SavedLayer, list[Flow]], list[Flow]]
) -> Flows:
    """CAddTable, CSubTable and CMulTable. `align` gives the entries one shape."""
    kind = layer.module.kind
    if kind == "CAddTable" and isinstance(x, Slices):
        return reduce(layer, whole(x), x.axis)
    parts = align(layer, tensors(layer, x))
    if kind == "CSubTable":
        first, second = tensors(layer, tuple(parts[:2]), 2)
        parts = [first, pointwise(layer, layer.floats(second), "Neg")]
    return layer.use(nn.Multiply if kind == "CMulTable" else nn.Add, on=tuple(parts))


def zero_rows(layer: SavedLayer, x: Flow, axes: int) -> ir.Value:
    """For each place along the first `axes` axes of `x.value`, whether all there is zero."""
    op, rank = layer.op, len(dims(x.value))
    filled = op.Cast(op.Not(op.Equal(x.value, constant(op, 0, x.dtype))), to=FLOAT)
    total = op.ReduceSum(filled, list(range(axes, rank)), keepdims=0) if axes < rank else filled
    return shaped(op.Not(cast(op, total, BOOL)), dims(x.value)[:axes])


def masked(layer: SavedLayer, x: Flow, mask: ir.Value) -> Flow:
    """`x`, with zeros where `mask` is true along its leading axes."""
    op, axes = layer.op, list(range(len(dims(mask)), len(dims(x.value))))
    y = op.Where(op.Unsqueeze(mask, axes) if axes else mask, constant(op, 0, x.dtype), x.value)
    return x.holding(shaped(y, dims(x.value)))
