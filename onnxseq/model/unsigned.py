"""Has activations that are quantised to int8 go through uint8, which gives the same numbers.

From opset 21 on, onnxruntime cannot load a model that reshapes a dequantised int8 activation: one
of its passes adds a QuantizeLinear that names its type, and the next changes that type.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.model.constants import stored_tensor
from onnxseq.model.nodes import kind, operands


def make_unsigned(model: ir.Model) -> None:
    for node in list(RecursiveGraphIterator(model.graph)):
        if _is_signed(node, "QuantizeLinear"):
            (y,), readers = node.outputs, node.outputs[0].consumers()
            if not y.is_graph_output() and all(_is_signed(n, "DequantizeLinear") for n in readers):
                node.attributes.pop("output_dtype", None)
                y.type = None
                for own in (node, *readers):
                    own.replace_input_with(2, _zero_point(own))
        elif _is_signed(node, "DequantizeLinear") and not _is_stored(operands(node, 1)[0]):
            _quantise_again(node)


def _is_signed(node: ir.Node, op_type: str) -> bool:
    x, _, zero = operands(node, 3)
    tensor = stored_tensor(zero) if kind(node) == op_type and zero is not None else None
    if tensor is None or zero.is_graph_input() or stored_tensor(x) is not None:
        return False
    return tensor.dtype == ir.DataType.INT8 and tensor.size == 1


def _is_stored(x: ir.Value) -> bool:
    """Whether it is a weight that the graph quantises."""
    if (source := x.producer()) is None or kind(source) != "QuantizeLinear":
        return False
    return stored_tensor(operands(source, 1)[0]) is not None


def _zero_point(node: ir.Node) -> ir.Value:
    signed = stored_tensor(operands(node, 3)[2])
    assert signed is not None and node.graph is not None
    tensor = ir.tensor(np.asarray(signed.numpy().astype(np.int16) + 128, np.uint8))
    zero = ir.Value(name=f"{node.outputs[0].name}/zero_point")
    node.graph.insert_before(node, ir.node("Constant", [], {"value": tensor}, outputs=[zero]))
    return zero


def _quantise_again(node: ir.Node) -> None:
    """Its bytes come from another kind of node, so they stay int8."""
    (y,), scale = node.outputs, node.inputs[1]
    uses = [use for use in y.uses() if kind(use.node) != "QuantizeLinear"]
    if uses and node.graph is not None:
        zero = _zero_point(node)
        whole, again = (ir.Value(name=f"{y.name}/{end}") for end in ("uint8", "again"))
        there = ir.node("QuantizeLinear", [y, scale, zero], outputs=[whole])
        back = ir.node("DequantizeLinear", [whole, scale, zero], outputs=[again])
        node.graph.insert_after(node, [there, back])
        for reader, index in uses:
            reader.replace_input_with(index, again)
