"""Restates the automatic paddings for which onnx infers other sizes than onnxruntime computes.

onnxruntime folds a `Shape` to the inferred size, which would mislead the backward pass.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.model.nodes import attribute, kind


def restate_padding(graph: ir.Graph) -> None:
    for node in graph:
        if not attribute(node, "auto_pad", "").startswith("SAME"):
            continue
        if kind(node) == "ConvTranspose" and "output_shape" not in node.attributes:
            _spell_out(node)
        elif max(attribute(node, "dilations", [1])) == 1:
            node.attributes.pop("ceil_mode", None)  # Every window is whole.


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
