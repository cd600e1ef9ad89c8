"""Restates the paddings for which onnx infers other sizes than onnxruntime computes.

onnxruntime folds a `Shape` to the inferred size, which would mislead the backward pass.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.model.editor import editing
from onnxseq.model.nodes import attribute, kind, operands


def restate_padding(graph: ir.Graph) -> None:
    for node in graph:
        if not attribute(node, "auto_pad", "").startswith("SAME"):
            continue
        if kind(node) == "ConvTranspose" and "output_shape" not in node.attributes:
            _spell_out(node)
        elif max(attribute(node, "dilations", [1])) == 1:
            node.attributes.pop("ceil_mode", None)  # Every window is whole.


def trim_first_pool(model: ir.Model) -> bool:
    """With `ceil_mode`, a last window that would start past the data is dropped.

    Before opset 22, inference counts it. So a pool of fixed size is cut to its last window.
    """
    for node in model.graph:
        x = operands(node, 1)[0]
        is_automatic = attribute(node, "auto_pad", "").startswith("SAME")
        if not attribute(node, "ceil_mode") or is_automatic or node.domain or x.shape is None:
            continue
        kernel = attribute(node, "kernel_shape")
        reach = (np.array(kernel) - 1) * attribute(node, "dilations", 1) + 1
        strides = attribute(node, "strides", [1] * len(kernel))
        pads = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
        for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
            if not isinstance(size, int):
                continue
            before, after = pads[:, axis]
            last = -(-(size + before + after - reach[axis]) // stride) * stride - before
            if last >= size > 0:
                end = int(last - stride + reach[axis])
                pads[1, axis] = max(end - size, 0)
                node.attributes.add(ir.AttrInt64s("pads", pads.ravel().tolist()))
                node.attributes.pop("auto_pad", None)
                with editing(model, "trimmed", before=node) as op:
                    node.replace_input_with(0, op.Slice(x, [0], [end], [axis + 2]))
                return True
    return False


def _spell_out(node: ir.Node) -> None:
    weights = node.inputs[1]
    kernel = attribute(node, "kernel_shape", weights and weights.shape and weights.shape[2:])
    if not kernel or not all(isinstance(size, int) for size in kernel):
        return
    reach = (np.array(kernel) - 1) * attribute(node, "dilations", 1) + 1
    overlap = reach + attribute(node, "output_padding", 0) - attribute(node, "strides", 1)
    total = np.maximum(overlap, 0)
    before = (total + (node.attributes.pop("auto_pad").value == "SAME_LOWER")) // 2
    node.attributes.add(ir.AttrInt64s("pads", np.concatenate([before, total - before]).tolist()))
