"""A float32 tensor as rows along its last axis, whatever its other axes are."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.facts import Facts
from onnxseq.graph.building import FLOAT, Op, vector
from onnxseq.model.nodes import RESHAPES, ancestors, kind, needed
from onnxseq.ops.dense.block import MOST_AXES


class Rows:
    def __init__(self, graph: ir.Graph, facts: Facts) -> None:
        self.graph, self.facts = graph, facts

    def holds(self, value: ir.Value | None) -> bool:
        """Whether it is rows that change from run to run."""
        if value is None or self.facts.dtype(value) != FLOAT or self.facts.is_steady(value):
            return False
        return 0 < len(self.facts.dims(value)) <= MOST_AXES

    def leading(self, value: ir.Value) -> list[Size]:
        return self.facts.dims(value)[:-1]

    def width(self, value: ir.Value) -> int:
        """0 if it varies."""
        return fixed(self.facts.dims(value)[-1]) or 0

    def is_view(self, node: ir.Node | None) -> bool:
        """Whether its result is the same rows."""
        if node is None or kind(node) not in (*RESHAPES, "Cast", "CastLike"):
            return False
        x, y = node.inputs[0], node.outputs[0]
        if x is None or not (self.holds(x) and self.holds(y)):
            return False
        return self.facts.dims(x)[-1] == self.facts.dims(y)[-1]

    def views_behind(self, value: ir.Value) -> Iterator[ir.Value]:
        yield value
        while self.is_view(node := value.producer()) and node and node.inputs[0]:
            yield (value := node.inputs[0])

    def origin(self, value: ir.Value) -> ir.Value:
        return list(self.views_behind(value))[-1]

    def arranged_like(self, value: ir.Value, other: ir.Value) -> ir.Value | None:
        """The rows of `value` with the leading axes of `other`, if the graph has them so."""
        wanted = self.leading(other)
        return next((x for x in self.views_behind(value) if self.leading(x) == wanted), None)

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """The nodes that need more than its shape."""
        nodes = dict.fromkeys(use.node for use in value.uses())
        return [node for node in nodes if kind(node) != "Shape" or node.graph is not self.graph]

    def weight_shape(self, value: ir.Value | None) -> list[int] | None:
        """Of float32 weights that onnxruntime can work out when it loads the model."""
        if value is None or self.facts.dtype(value) != FLOAT or not self.facts.is_steady(value):
            return None
        for node in ancestors([value]):
            # A dequantised weight is for onnxruntime's own integer products.
            if "Dequantize" in node.op_type or not all(map(self.facts.is_steady, needed(node))):
                return None
        return list(map(int, self.facts.dims(value)))

    def is_vector(self, value: ir.Value | None, x: ir.Value) -> bool:
        """Whether it has a weight for each entry of a row of `x`, and adds no axis to `x`."""
        shape = self.weight_shape(value) or []
        is_flat = 0 < len(shape) <= len(self.facts.dims(x)) and set(shape[:-1]) <= {1}
        return is_flat and shape[-1] == self.width(x)


def shape_with(op: Op, x: ir.Value, width: int) -> ir.Value:
    """The shape of `x`, if its rows were that wide."""
    return vector(op, op.Shape(x, end=-1), width)


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value | None:
    first, second = node.inputs
    return second if first is value else first
