"""Which rule differentiates which node, and how a rule is called.

A rule is `rule(op, dy, *inputs, **attributes)`, and returns one gradient, or None, per input. For
a node with several outputs, `dy` is a tuple with None where no gradient arrives. A rule that names
them as keywords also gets `y`, the outputs in the same form, and `wanted`, a flag per input. It may
build more than is wanted, since unused nodes are dropped. What a node's subgraphs read from outside
counts as further inputs, and `functions` are the model's.

A node is refused if it has an attribute that its rule neither takes nor lists under `knows`: those
that it reads off the node, or that do not change the gradient.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op
from onnxseq.model.nodes import captured, subgraphs
from onnxseq.model.operators import operator_of

Gradients = Sequence[ir.Value | None]
Functions = Sequence[ir.Function]
_F = TypeVar("_F", bound=Callable[..., Gradients])


class NoGradient(Exception):
    """A rule cannot take this particular node. The message says why, a line to an argument."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Gradients]
    inputs: tuple[int, ...] | None = None  # those that have a gradient; None for all
    several_outputs: bool = False
    knows: tuple[str, ...] = ()

    def reaches(self, position: int) -> bool:
        return self.inputs is None or position in self.inputs

    def apply(
        self, op: Op, node: ir.Node, dys: Gradients, wanted: tuple[bool, ...], functions: Functions
    ) -> list[ir.Value | None]:
        def form(values: Gradients) -> Any:
            return tuple(values) if self.several_outputs else values[0]

        if not self.several_outputs and (dys[0] is None or any(dys[1:])):
            raise NoGradient("only its first output has a gradient")
        parameters = inspect.signature(self.function).parameters.values()
        keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        # One of our operators has been given its attributes already, and refuses others.
        offered = {} if node.domain else {k: a.value for k, a in node.attributes.items()}
        if unknown := offered.keys() - keywords - set(self.knows):
            raise NoGradient(f"its rule does not know the attribute {', '.join(sorted(unknown))}")
        offered |= {"y": form(node.outputs), "wanted": wanted, "functions": functions}
        given = {name: value for name, value in offered.items() if name in keywords}
        shares = self.function(op, form(dys), *inputs_of(node), **given)
        shares = [shares] if isinstance(shares, ir.Value) else list(shares)
        return (shares + [None] * len(wanted))[: len(wanted)]


RULES: dict[str, Rule] = {}

# Their results do not change, almost anywhere, under a small change of a float input.
CONSTANT = {
    *("ArgMax", "ArgMin", "Hardmax", "NonZero", "Ceil", "Floor", "Round", "Sign", "IsInf", "IsNaN"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Shape", "Size", "ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike"),
}


def vjp(
    *op_types: str,
    inputs: tuple[int, ...] | None = None,
    several_outputs: bool = False,
    knows: tuple[str, ...] = (),
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(op_types, Rule(function, inputs, several_outputs, knows)))
        return function

    return register


def inputs_of(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *captured(*subgraphs(node))]


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """What a value always is. An input may differ from its default, and a weight gets trained."""
    if value is None or value.is_graph_input() or (value.is_initializer() and is_float(value)):
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def rule_for(node: ir.Node, opsets: Mapping[str, int]) -> Rule | None:
    if not node.domain:
        return RULES.get(node.op_type)
    method = getattr(operator_of(node, opsets), "vjp", None)
    return method and Rule(method, several_outputs=len(node.outputs) > 1)
