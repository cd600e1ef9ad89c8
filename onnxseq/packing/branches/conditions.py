"""What decides an If, and putting one of its branches in its place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.graph import checks
from onnxseq.graph.building import SHORTCUT, Op, shaped, size, vector
from onnxseq.model.editor import drop_unused, editing
from onnxseq.model.nodes import ancestors, attribute, behind, kind, needed, operands

BRANCHES = {True: "then_branch", False: "else_branch"}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def ifs_of(graph: ir.Graph) -> list[ir.Node]:
    """But for our own, which choose between two ways to the same result."""
    found = (node for node in graph if kind(node) == "If")
    return [
        node
        for node in found
        if getattr(attribute(node, "then_branch"), "name", SHORTCUT) != SHORTCUT
    ]


def condition_of(node: ir.Node) -> ir.Value:
    return behind(operands(node, 1)[0], "Identity")


def may_change_rank(node: ir.Node, facts: Facts) -> bool:
    """Facts takes each rank from one run, which proves nothing after such a node."""
    x, axes = operands(node, 2)
    if kind(node) == "Squeeze" and axes is None:
        return (shape := facts.shape(x)) is None or None in map(fixed, shape)
    if kind(node) in ("Reshape", "Expand", "ConstantOfShape"):
        return not (shape := facts.shape(node.inputs[-1])) or fixed(shape[0]) is None
    return kind(node) in ("If", "Loop", "Scan")


def settle(model: ir.Model, learn: Callable[[], Facts]) -> int:
    """Inlines each If that always goes one way, and counts them."""
    count = 0
    while unsure := [node for node in ifs_of(model.graph) if not _reads_contents(node)]:
        facts = learn()
        verdicts = {node: _verdict(condition_of(node), facts) for node in unsure}
        settled = {node: verdict for node, verdict in verdicts.items() if verdict is not None}
        if not settled:
            break
        for node, verdict in settled.items():
            _take_branch(node, verdict)
        _clean(model)
        count += len(settled)
    return count


def assume(model: ir.Model, node: ir.Node, verdict: bool) -> None:
    """Inlines that branch of the If, and of each other one with its condition."""
    condition = condition_of(node)
    while alike := [other for other in ifs_of(model.graph) if condition_of(other) is condition]:
        for other in alike:
            _take_branch(other, verdict)
    _clean(model)


def measure_inputs_instead(model: ir.Model, node: ir.Node, facts: Facts) -> None:
    """Has a condition on the size of an inner value read the inputs that give it that size."""
    if not _has_steady_ranks(condition_of(node), facts):
        return
    places = defaultdict(list)
    for x in (x for x in model.graph.inputs if not x.is_initializer()):
        for axis, own in enumerate(facts.shape(x) or ()):
            places[own].append((x, axis))
    readers = ancestors([condition_of(node)])
    with editing(model, "condition") as op:
        for reader in (n for n in model.graph if kind(n) == "Shape" and n in readers):
            sizes = facts.entries(reader.outputs[0])
            if sizes and all(fixed(n) is not None or n in places for n in sizes):
                parts = (_common_size(op, places[n]) if fixed(n) is None else int(n) for n in sizes)
                _give_to(readers | {node}, reader.outputs[0], vector(op, *parts))


def _common_size(op: Op, places: Sequence[tuple[ir.Value, int]]) -> ir.Value:
    """The model broadcasts them against each other, and Facts took none of them to be 1."""
    (first, axis), *others = places
    common = shaped(size(op, first, axis), [1])
    for x, own in others:
        wrong = checks.differs(op, common, size(op, x, own))
        expected = f"axis {own} as long as axis {axis} of {first.name}"
        common = checks.guard(op, common, wrong, str(x.name), expected)
    return common


def _give_to(readers: Collection[ir.Node], old: ir.Value, new: ir.Value) -> None:
    for node, index in list(old.uses()):
        if node in readers:
            node.replace_input_with(index, new)


def _reads_contents(node: ir.Node) -> bool:
    readers = [n for n in ancestors([condition_of(node)]) if kind(n) not in ("Shape", "Size")]
    values = [condition_of(node), *(x for reader in readers for x in needed(reader))]
    return any(x.is_graph_input() for x in values) and not any(
        kind(x.producer()) == "Size" for x in values
    )


def _verdict(condition: ir.Value, facts: Facts) -> bool | None:
    if (value := facts.constant(condition)) is None or not _has_steady_ranks(condition, facts):
        return None
    # Facts takes no size of an input to be 0, and a model may well ask whether it is.
    tests = (node for node in ancestors([condition]) if kind(node) in _COMPARISONS)
    for a, b in (map(facts.entries, operands(test, 2)) for test in tests):
        if a is None or b is None or not (a == b or None not in map(fixed, (*a, *b))):
            return None
    return bool(value.item())


def _has_steady_ranks(value: ir.Value, facts: Facts) -> bool:
    nodes = ancestors([value], past_shapes=True)
    inputs = (x for node in nodes for x in node.inputs if x is not None and x.is_graph_input())
    is_declared = all(x.shape is not None for x in inputs)
    return is_declared and not any(may_change_rank(node, facts) for node in nodes)


def _take_branch(node: ir.Node, verdict: bool) -> None:
    graph, branch = node.graph, attribute(node, BRANCHES[verdict])
    assert graph is not None
    for dropped in RecursiveGraphIterator(attribute(node, BRANCHES[not verdict])):
        for index in range(len(dropped.inputs)):
            dropped.replace_input_with(index, None)
    _forget_shapes_after(node)
    nodes, ends = list(branch), [ir.node("Identity", [y]) for y in branch.outputs]
    branch.outputs.clear()
    branch.remove(nodes)
    for name in list(branch.initializers):
        weight = branch.initializers.pop(name)
        while weight.name in graph.initializers:
            weight.name += "'"
        graph.register_initializer(weight)
    results = [end.outputs[0] for end in ends]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], [*nodes, *ends], node.outputs, results
    )


def _forget_shapes_after(node: ir.Node) -> None:
    """An exporter declares those of the branch that it took. Our operators' are their own."""
    after = set(node.outputs)
    for later in node.graph or ():
        if after.intersection(needed(later)):
            after.update(later.outputs)
    for value in after:
        if not any(reader.overload for reader in value.consumers()):
            value.shape = None


def _clean(model: ir.Model) -> None:
    drop_unused(model)
    passes.NameFixPass()(model)
