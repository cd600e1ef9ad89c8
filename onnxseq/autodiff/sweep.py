"""The reverse sweep. It knows no operator by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnxseq.autodiff import rules  # noqa: F401  (registers them)
from onnxseq.autodiff.registry import CONSTANT, Functions, NoGradient, inputs_of, is_float, rule_for
from onnxseq.errors import Error
from onnxseq.graph.building import Op
from onnxseq.model.for_training import is_detach
from onnxseq.model.nodes import kind, needed


class Path:
    """The nodes, and the values, through which `sources` act on `targets`."""

    def __init__(
        self,
        graph: ir.Graph,
        sources: Iterable[ir.Value],
        targets: Iterable[ir.Value],
        functions: Functions = (),
    ) -> None:
        self.opsets, self.functions = graph.opset_imports, functions
        varied, candidates = set(sources), []
        for node in graph:
            if acting := [x for x in self._operands(node) if x in varied]:
                # Without a rule, integers count too: a quantised weight is not a zero gradient.
                exact = rule_for(node, self.opsets) and all(map(is_float, acting))
                varied.update(y for y in node.outputs if not exact or _may_hold_floats(y))
                candidates.append((node, acting))
        self.values = varied.intersection(targets)
        self.nodes: list[ir.Node] = []  # last first
        for node, acting in reversed(candidates):
            if self.values.intersection(node.outputs):
                self.nodes.append(node)
                self.values.update(acting)

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        if kind(node) in CONSTANT or is_detach(node):
            return []
        if (rule := rule_for(node, self.opsets)) is None:
            return needed(node)
        inputs = enumerate(inputs_of(node))
        return [x for place, x in inputs if x is not None and rule.reaches(place)]


def _may_hold_floats(value: ir.Value) -> bool:
    return is_float(value) or not isinstance(value.type, ir.TensorType)


def backward(op: Op, path: Path, seeds: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """The gradient of each value on `path`, given those of its targets."""
    grads, refused = dict(seeds), []
    for node in path.nodes:
        inputs = inputs_of(node)
        wanted = tuple(x in path.values for x in inputs)
        dys = [grads.get(y) for y in node.outputs]
        try:
            shares = _shares(op, node, path, dys, wanted)
        except NoGradient as reason:
            name = node.name or node.outputs[0].name
            first, *more = reason.args
            refused.append([f"{kind(node)} node {name!r}: {first}", *more])
            # Any stand-in lets the sweep go on, to find the other nodes to report.
            shares = [x if x is not None and is_float(x) else None for x in inputs]
        for x, dx, is_wanted in zip(inputs, shares, wanted, strict=True):
            if x is not None and dx is not None and is_wanted:
                dx.type, dx.shape = x.type, x.shape
                grads[x] = op.Add(grads[x], dx) if x in grads else dx
                grads[x].shape = x.shape
    if refused:
        lines = (f"  {line}" for report in reversed(refused) for line in report)
        raise Error(f"cannot differentiate {len(refused)} node(s):", *lines)
    return grads


def _shares(
    op: Op, node: ir.Node, path: Path, dys: list[ir.Value | None], wanted: tuple[bool, ...]
) -> list[ir.Value | None]:
    rule = rule_for(node, path.opsets)
    if rule is None:
        raise NoGradient("it has no gradient rule")
    if not any(dys):
        return [None] * len(wanted)
    if any(x is not None and (x.shape is None or x.type is None) for x in inputs_of(node)):
        raise NoGradient("the type or rank of an input is neither declared nor inferable")
    return rule.apply(op, node, dys, wanted, path.functions)
