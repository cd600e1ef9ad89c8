"""Convolutions and pooling, of any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, NoGradient, vjp
from onnxseq.autodiff.rules.indexing import scatter_flat
from onnxseq.graph.building import (
    INT64,
    Op,
    constant,
    dims,
    dtype_of,
    full,
    merge_leading,
    reshape_like,
    size,
    vector,
)


class _Window:
    """A kernel sliding over `wide` to give `narrow`, with the padding made explicit."""

    def __init__(self, op: Op, y: Value, wide: Value, narrow: Value, kernel: Sequence[Any]) -> None:
        node: Any = y.producer()
        if not all(isinstance(n, int) for n in kernel):
            raise NoGradient("the size of its kernel must be known")
        self.op, self.axes = op, list(range(2, 2 + len(kernel)))
        ones, attributes = [1] * len(kernel), node.attributes
        self.strides = list(attributes.get_ints("strides", ones))
        self.dilations = list(attributes.get_ints("dilations", ones))
        self.group = attributes.get_int("group", 1)
        reach = constant(op, (np.array(kernel) - 1) * self.dilations + 1, INT64)
        covered = op.Add(op.Mul(op.Sub(op.Shape(narrow, start=2), 1), self.strides), reach)
        excess = op.Sub(covered, op.Shape(wide, start=2))
        auto_pad = attributes.get_string("auto_pad", "NOTSET")
        if auto_pad.startswith("SAME"):
            before = op.Div(op.Add(op.Max(excess, 0), int(auto_pad == "SAME_LOWER")), 2)
        else:
            before = constant(
                op, attributes.get_ints("pads", [0] * len(kernel))[: len(kernel)], INT64
            )
        # Negative after the end where the last window stops short of it.
        self.pads = vector(op, before, op.Sub(excess, before))

    def padded(self, wide: Value) -> Value:
        return self.op.Pad(wide, self.pads, None, self.axes)

    def slide(self, wide: Value, kernel: Value) -> Value:
        return self.op.Conv(self.padded(wide), kernel, **self._settings())

    def spread(self, narrow: Value, kernel: Value) -> Value:
        op = self.op
        covered = op.ConvTranspose(narrow, kernel, **self._settings())
        return op.Pad(covered, op.Neg(self.pads), None, self.axes)

    def kernel_gradient(self, wide: Value, narrow: Value) -> Value:
        """A convolution in which the batch plays the channels, and `narrow` the kernel."""
        op, wide, swap = self.op, self.padded(wide), [1, 0, *self.axes]
        space, batch = op.Shape(wide, start=2), size(op, narrow)
        channels = op.Div(size(op, wide, 1), self.group)
        grouped = op.Reshape(wide, vector(op, batch, self.group, channels, space))
        grouped = op.Transpose(grouped, perm=[2, 1, 0, *(axis + 1 for axis in self.axes)])
        image = op.Reshape(grouped, vector(op, channels, op.Mul(batch, self.group), space))
        settings = {"strides": self.dilations, "dilations": self.strides, "group": self.group}
        return op.Transpose(op.Conv(image, op.Transpose(narrow, perm=swap), **settings), perm=swap)

    def _settings(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "group": self.group}


@vjp("Conv")
def conv(op: Op, dy: Value, x: Value, w: Value, b: Value | None = None, *, y: Value) -> Gradients:
    window = _Window(op, y, x, y, dims(w)[2:])
    db = op.ReduceSum(dy, [0, *window.axes], keepdims=0)
    return window.spread(dy, w), window.kernel_gradient(x, dy), db


@vjp("ConvTranspose")
def conv_transpose(
    op: Op,
    dy: Value,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    y: Value,
    output_shape: Any = None,
) -> Gradients:
    if output_shape:
        raise NoGradient("output_shape has no gradient rule")
    window = _Window(op, y, y, x, dims(w)[2:])
    db = op.ReduceSum(dy, [0, *window.axes], keepdims=0)
    return window.slide(dy, w), window.kernel_gradient(dy, x), db


@vjp("AveragePool")
def average_pool(op: Op, dy: Value, x: Value, *, y: Value, kernel_shape: Any) -> Gradients:
    node: Any = y.producer()
    window, dtype = _Window(op, y, x, y, kernel_shape), dtype_of(x)
    kernel = constant(op, np.ones([1, 1, *kernel_shape]), dtype)
    # Pooling ones shows each window's divisor, however padding and ceil_mode count towards it.
    ones = full(op, vector(op, 1, 1, op.Shape(x, start=2)), 1, dtype)
    weights = op.Div(op.AveragePool(ones, **node.attributes), window.slide(ones, kernel))
    shares = op.Mul(dy, weights)
    shares.shape = y.shape
    return (
        reshape_like(op, window.spread(op.Unsqueeze(merge_leading(op, shares), [1]), kernel), x),
    )


@vjp("MaxPool")
def max_pool(op: Op, dy: Value, x: Value, *, y: Value) -> Gradients:
    node: Any = y.producer()
    attributes = {name: a for name, a in node.attributes.items() if name != "storage_order"}
    _, positions = op.MaxPool(x, **attributes, _outputs=2)
    return (scatter_flat(op, dy, positions, x),)
