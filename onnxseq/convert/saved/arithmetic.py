"""Classes without weights that compute: pointwise, along an axis, or over a table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.site import Site, Slices, shared
from onnxseq.convert.saved.tables import tensors, whole
from onnxseq.graph.building import BOOL, FLOAT, cast, constant, dims, shaped
from onnxseq.nn.flow import Flow, Refusal, Tree


def pointwise(site: Site, x: Flow, op_type: str, *numbers: float | np.ndarray) -> Flow:
    with np.errstate(over="ignore"):
        others = [constant(site.op, number, x.dtype) for number in numbers]
    return x.holding(shaped(getattr(site.op, op_type)(x.value, *others), dims(x.value)))


def _activation(layer: type[nn.Layer], site: Site, x: Tree) -> Tree:
    return site.use(layer, on=site.tensor(x))


shared.update(
    {kind: partial(_activation, getattr(nn, kind)) for kind in ("Tanh", "Sigmoid", "ReLU")}
)


@shared("Abs")
def absolute(site: Site, x: Tree) -> Tree:
    return pointwise(site, site.floats(x), "Abs")


@shared("AddConstant", "MulConstant")
def with_constant(site: Site, x: Tree) -> Tree:
    x, number = site.floats(x), site.module.options.get("constant_scalar")
    if isinstance(number, np.ndarray) and number.strides == (number.itemsize,) and x.rank:
        site.scope.expect_size(x.shape[-1], len(number), f"{len(number)} features")
    else:
        number = site.module.number("constant_scalar")
    return pointwise(site, x, site.module.kind.removesuffix("Constant"), number)


@shared("Dropout")
def dropout(site: Site, x: Tree) -> Tree:
    if site.module.flag("stochastic_inference"):
        raise Refusal("it drops at random even when evaluating, which is not supported")
    p = site.module.number("p")
    y = site.use(nn.Dropout, p, on=site.tensor(x))
    return y if site.module.flag("v2") else pointwise(site, y, "Mul", 1 - p)


@shared("SoftMax", "LogSoftMax")
def softmax(site: Site, x: Tree) -> Tree:
    """On rank 3 and 4 the input is an image, and the classes are its planes."""
    x = site.tensor(x)
    if not 1 <= x.rank <= 4 or site.module.integer("pos", 1) != 1:
        raise Refusal(f"expected an input of rank 1 to 4, and no pos, got rank {x.rank}")
    site.across(x, axis := 1 - x.rank % 2)
    return site.use(nn.Softmax if site.module.kind == "SoftMax" else nn.LogSoftmax, axis, on=x)


@shared("Sum", "Mean", "Max", "Min")
def reduction(site: Site, x: Tree) -> Tree:
    x, module = site.floats(x), site.module
    axis = site.axis(x, module.integer("dimension", 1), module.integer("nInputDims", None))
    return reduce(site, x, axis)


def reduce(site: Site, x: Flow, axis: int) -> Flow:
    """Neither framework drops a tensor's only axis."""
    kind = "Mean" if site.module.flag("sizeAverage") else site.module.kind
    site.across(x, axis)
    if kind == "Min":
        y = pointwise(site, site.use(nn.Max, axis, on=pointwise(site, x, "Neg")), "Neg")
    else:
        y = site.use({"Mean": nn.Mean, "Max": nn.Max}.get(kind, nn.Sum), axis, on=x)
    return y if y.rank and site.module.flag("squeeze", True) else sizes.with_axis(site.op, y, axis)


def combine(site: Site, x: Tree, align: Callable[[Site, list[Flow]], list[Flow]]) -> Tree:
    """CAddTable, CSubTable and CMulTable. `align` gives the entries one shape."""
    kind = site.module.kind
    if kind == "CAddTable" and isinstance(x, Slices):
        return reduce(site, whole(x), x.axis)
    parts = align(site, tensors(site, x))
    if kind == "CSubTable":
        first, second = tensors(site, tuple(parts[:2]), 2)
        parts = [first, pointwise(site, site.floats(second), "Neg")]
    return site.use(nn.Multiply if kind == "CMulTable" else nn.Add, on=tuple(parts))


def zero_rows(site: Site, x: Flow, axes: int) -> ir.Value:
    """For each place along the first `axes` axes of `x.value`, whether all there is zero."""
    op, rank = site.op, len(dims(x.value))
    filled = op.Cast(op.Not(op.Equal(x.value, constant(op, 0, x.dtype))), to=FLOAT)
    total = op.ReduceSum(filled, list(range(axes, rank)), keepdims=0) if axes < rank else filled
    return shaped(op.Not(cast(op, total, BOOL)), dims(x.value)[:axes])


def masked(site: Site, x: Flow, mask: ir.Value) -> Flow:
    """`x`, with zeros where `mask` is true along its leading axes."""
    op, axes = site.op, list(range(len(dims(mask)), len(dims(x.value))))
    y = op.Where(op.Unsqueeze(mask, axes) if axes else mask, constant(op, 0, x.dtype), x.value)
    return x.holding(shaped(y, dims(x.value)))
