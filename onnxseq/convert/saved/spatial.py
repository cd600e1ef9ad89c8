"""Convolution and pooling on images."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.dense import MAX_REACH
from onnxseq.convert.saved.layer import SavedLayer, shared
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, constant, dims, shaped, vector
from onnxseq.nn.flow import Flows, Refusal

_SAME = [-1, -1]  # BigDL's padding that keeps the size
_PLANES_LAST = 1  # BigDL's NHWC


class _Window:
    """Each list is for the height, then the width."""

    def __init__(self, layer: SavedLayer, pooling: bool) -> None:
        module, self._site = layer.module, layer
        padding = module.integer("padding", 0)  # Old files have one for both.
        self.kernel = [module.integer(f"k{s}", least=1, most=MAX_REACH) for s in "HW"]
        self.strides = [module.integer(f"d{s}", 1, 1, MAX_REACH) for s in "HW"]
        self.before = [module.integer(f"pad{s}", padding, -1, MAX_REACH) for s in "HW"]
        if same := self.before == _SAME:
            self.before = [0, 0]
        self.same, self.after = same, self.before
        each = list(zip(self.kernel, self.strides, self.before, strict=True))
        if min(self.before) < 0 or (pooling and any(p > k // 2 for k, _, p in each)):
            raise Refusal("expected padding of at least 0 and, to pool, of half the kernel at most")
        if pooling and module.flag("ceil_mode") and not same:
            # Rounding up is more padding, short of a window that holds nothing else.
            self.after = [min(p + s - 1, k - 1) for k, s, p in each]

    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self.strides}

    def padded(self, images: ir.Value, pads: list[int], fill: float) -> ir.Value:
        op = self._site.op
        amounts = vector(op, *pads)
        if self.same:
            extent, strides = op.Shape(images, start=2), vector(op, *self.strides)
            last = op.Mul(op.Div(op.Sub(extent, 1), strides), strides)
            total = op.Max(op.Sub(op.Add(last, vector(op, *self.kernel)), extent), 0)
            amounts = vector(op, op.Div(total, 2), op.Sub(total, op.Div(total, 2)))
        elif not any(pads):
            return images
        return op.Pad(images, amounts, constant(op, fill, FLOAT), [2, 3])

    def slide(self, x: Flows, apply: Callable[[ir.Value], ir.Value], *planes: int) -> Flows:
        """`apply` takes and gives `[batch, planes, height, width]`, with `planes` in and out."""
        layer = self._site
        scope, op, x = layer.scope, layer.op, layer.scope.floats(layer.tensor(x))
        if x.rank not in (3, 4) or (x.lengths is not None and x.rank == 3):
            raise Refusal(f"expected an image or a batch of them, got an input of rank {x.rank}")
        for axis in (-3, -2, -1):
            scope.axis(x, axis)
        lead, last = len(dims(x.value)) - 3, layer.module.integer("format", 0) == _PLANES_LAST
        images = sizes.merge(op, x.value, 0, lead)
        images = sizes.moved(op, images, 3, 1) if last else images
        batch, depth, *extent = dims(images)
        if planes:
            scope.expect_size(depth, planes[0], f"{planes[0]} planes")
        sizes.keep_ample(scope, *extent)
        least = [k - a - b for k, a, b in zip(self.kernel, self.before, self.after, strict=True)]
        least = [1, 1] if self.same else least
        expected = f"images of at least {max(least[0], 1)} by {max(least[1], 1)}"
        if any((sizes.in_example(scope, n) or m) < m for n, m in zip(extent, least, strict=True)):
            raise Refusal(f"expected {expected}")
        if not all(isinstance(n, int) for n in extent):
            small = op.Less(op.Shape(images, start=2), [max(m, 1) for m in least])
            images = checks.guard_tensor(op, images, small, scope.label, expected)
        counts = [
            (n - m if s == 1 else (n - m) // s) + 1
            for n, m, s in zip(extent, least, self.strides, strict=True)
        ]
        y = shaped(apply(images), [batch, planes[1] if planes else depth, *counts])
        y = sizes.moved(op, y, 1, 3) if last else y
        return x.holding(sizes.unmerge(op, y, x.value, 0, lead))


@shared.rule("SpatialConvolution", "SpatialConvolutionMM")
def convolution(layer: SavedLayer, x: Flows) -> Flows:
    module, op, window = layer.module, layer.op, _Window(layer, pooling=False)
    planes = [module.integer(name, least=1) for name in ("nInputPlane", "nOutputPlane")]
    groups = module.integer("groups", 1, least=1)
    if planes[0] % groups or planes[1] % groups:
        raise Refusal(f"expected numbers of planes that divide into {groups} groups")
    layer.shape("weight")
    if module.integer("format", 0) == _PLANES_LAST:
        weight = layer.weight("weight", *window.kernel, *planes)
        weight = sizes.transposed(op, weight, [3, 2, 0, 1])
    else:
        weight = layer.weight("weight", planes[1], planes[0] // groups, *window.kernel)
    bias, settings = layer.weight("bias", planes[1]), window.attributes()

    def apply(images: ir.Value) -> ir.Value:
        images = window.padded(images, [0] * 4, 0)
        return op.Conv(images, weight, bias, group=groups, pads=window.before * 2, **settings)

    return window.slide(x, apply, *planes)


@shared.rule("SpatialMaxPooling")
def max_pooling(layer: SavedLayer, x: Flows) -> Flows:
    window = _Window(layer, pooling=True)

    def apply(images: ir.Value) -> ir.Value:
        images = window.padded(images, window.before + window.after, -math.inf)
        return layer.op.MaxPool(images, **window.attributes())

    return window.slide(x, apply)


def average_pooling(layer: SavedLayer, x: Flows) -> Flows:
    module, op, window = layer.module, layer.op, _Window(layer, pooling=True)
    pads, settings = window.before + window.after, window.attributes()
    counts_padding = module.flag("count_include_pad", True)

    def apply(images: ir.Value) -> ir.Value:
        y = op.AveragePool(window.padded(images, pads, 0), **settings)
        if any(pads) and not (counts_padding and window.before == window.after):
            # The share of each window that counts. What rounding up added never does.
            counted = window.before * 2 if counts_padding else [0] * 4
            shape = vector(
                op, 1, 1, op.Add(op.Shape(images, start=2), [2 * n for n in counted[:2]])
            )
            ones = op.Expand(constant(op, 1, FLOAT), shape)
            rest = [p - n for p, n in zip(pads, counted, strict=True)]
            y = op.Div(y, op.AveragePool(window.padded(ones, rest, 0), **settings))
        if not module.flag("divide", True):
            y = op.Mul(y, constant(op, math.prod(window.kernel), FLOAT))
        return y

    return window.slide(x, apply)
