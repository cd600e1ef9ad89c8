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

_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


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
        if attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
            before = self._automatic_padding(node, wide, kernel, excess)
        else:
            pads = attributes.get_ints("pads", [0] * len(kernel))
            before = constant(op, pads[: len(kernel)], INT64)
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

    def _automatic_padding(self, node: Any, wide: Value, kernel: Any, excess: Value) -> Value:
        """What onnxruntime puts before the data. Where strides leave gaps, it may crop instead."""
        op = self.op
        if node.op_type == "Conv":  # It crops one less than pooling does.
            total = op.Add(excess, op.Cast(op.Less(excess, 0), to=INT64))
        elif node.op_type == "ConvTranspose":
            total = op.Add(excess, list(node.attributes.get_ints("output_padding", [0])))
        else:  # Pooling pads as if it had no dilation.
            dilated = np.greater(self.dilations, 1) & np.greater(kernel, 1)
            if (dilated & np.greater(self.strides, kernel)).any():
                raise NoGradient("it has auto_pad, dilations and strides beyond its kernel")
            if (dilated & [isinstance(n, int) for n in dims(wide)[2:]]).any():
                raise NoGradient("onnx infers a wrong size from its auto_pad and dilations")
            in_last_stride = op.Add(op.Mod(op.Sub(op.Shape(wide, start=2), 1), self.strides), 1)
            total = op.Sub(constant(op, kernel, INT64), in_last_stride)
        total = op.Add(total, int(node.attributes["auto_pad"].value == "SAME_LOWER"))
        return op.Mul(op.Sign(total), op.Div(op.Abs(total), 2))

    def _settings(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "group": self.group}


@vjp("Conv", knows=(*_WINDOW, "group"))
def conv(op: Op, dy: Value, x: Value, w: Value, b: Value | None = None, *, y: Value) -> Gradients:
    window = _Window(op, y, x, y, dims(w)[2:])
    db = op.ReduceSum(dy, [0, *window.axes], keepdims=0)
    return window.spread(dy, w), window.kernel_gradient(x, dy), db


@vjp("ConvTranspose", knows=(*_WINDOW, "group", "output_padding"))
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


@vjp("AveragePool", knows=(*_WINDOW, "ceil_mode", "count_include_pad"))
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


@vjp("MaxPool", knows=(*_WINDOW, "ceil_mode", "storage_order"))
def max_pool(op: Op, dy: Value, x: Value, *, y: Value) -> Gradients:
    node: Any = y.producer()
    attributes = {name: a for name, a in node.attributes.items() if name != "storage_order"}
    _, positions = op.MaxPool(x, **attributes, _outputs=2)
    return (scatter_flat(op, dy, positions, x),)
