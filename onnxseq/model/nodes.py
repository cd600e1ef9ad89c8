"""Reading the nodes of someone else's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

#: In the metadata of a scalar initializer: it is a weight, where most scalars are settings.
LEARNED = "onnxseq.learned"


def microsoft(*names: str) -> list[str]:
    return [f"com.microsoft::{name}" for name in names]


ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf"),
    *("Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf"),
    *("IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mod"),
    *("Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid"),
    *("Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where", "Xor"),
    *microsoft("BiasGelu", "FastGelu", "Gelu", "QuickGelu"),
}
REDUCTIONS = {
    f"Reduce{name}"
    for name in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
}
RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def kind(node: ir.Node | onnx.NodeProto | None) -> str:
    """`MatMul`, or `com.microsoft::Gelu`."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operands(node: ir.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for those left out."""
    return [*node.inputs, *[None] * count][:count]


def needed(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    found = [x for x in node.inputs if x is not None]
    return found + [x for graph in subgraphs(node) for inner in graph for x in needed(inner)]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def captured(*graphs: ir.Graph) -> list[ir.Value]:
    """The values from outside that these subgraphs read."""
    read: list[ir.Value | None] = []
    own: set[ir.Value] = set()
    for graph in graphs:
        own.update(graph.inputs, graph.initializers.values(), *(node.outputs for node in graph))
        read += [x for node in graph for x in (*node.inputs, *captured(*subgraphs(node)))]
        read.extend(graph.outputs)
    return [x for x in dict.fromkeys(read) if x is not None and x not in own]


def is_learned(value: ir.Value) -> bool:
    return value.const_value is not None and LEARNED in value.const_value.metadata_props


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def ancestors(values: Iterable[ir.Value], *, past_shapes: bool = False) -> set[ir.Node]:
    """The nodes that compute `values`, up to and including those that only read a shape.

    With `past_shapes`, every node that must run for them.
    """
    found, pending = set(), list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += needed(node) if past_shapes or kind(node) != "Shape" else []
    return found


def behind(value: ir.Value, *kinds: str) -> ir.Value:
    """The value that a chain of nodes of these kinds starts from."""
    while (node := value.producer()) and kind(node) in kinds and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def describe(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}"
