"""The sliding windows of convolutions and pools, read from their attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxseq.model.nodes import attribute

POOLS = ("MaxPool", "AveragePool")


class Window(NamedTuple):
    """Along one axis, output `i` reads `span` positions from `i * stride - before` on."""

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0  # the padding at the end


def windows_of(node: ir.Node, kernel: Sequence[int]) -> list[Window | None]:
    """One for each axis after the channels, or None where the padding depends on the size."""
    count, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
    windows: list[Window | None] = []
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        span = (size - 1) * dilation + 1
        if not mode.startswith("SAME"):
            windows.append(Window(span, stride, pads[axis], pads[count + axis]))
        else:
            before = (span - (mode == "SAME_UPPER")) // 2
            windows.append(Window(span, 1, before, span - 1 - before) if stride == 1 else None)
    return windows
