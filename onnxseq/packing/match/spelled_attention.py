"""Finds attention that is spelled out around a Softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.dataflow import MASK_FILL
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Axis
from onnxseq.errors import Left
from onnxseq.graph.building import FLOAT
from onnxseq.model.nodes import attribute, kind, operands
from onnxseq.packing.match.attention import LOWEST, FoundAttention, Term, fixed_size, operand

_ON_SCORES = ("Add", "Mul", "Div", "Where", "Max", "Cast", "Identity")
_LONGEST_CHAIN = 8


@dataclass
class _Scores:
    """The product of q and k, and what has been done to it so far."""

    product: ir.Node
    nodes: list[ir.Node]
    scale: float = 1.0
    factors: list[tuple[ir.Value, int]] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)


def find(softmax: ir.Node, facts: Facts) -> FoundAttention | None:
    """None if it is no attention at all."""
    given, weights, covers = operands(softmax, 1)[0], softmax.outputs[0], [softmax]
    shape = facts.shape(given) or []
    if attribute(softmax, "axis", -1) not in (-1, len(shape) - 1):
        return None
    # Before opset 13 a softmax flattened its input, which an upgrade spells out.
    if kind(flatten := given.producer()) == "Flatten" and len(weights.consumers()) == 1:
        reshape, whole = weights.consumers()[0], facts.dims(flatten.inputs[0])
        restores = kind(reshape) == "Reshape" and facts.shape(reshape.outputs[0]) == whole
        if restores and whole[-1] == shape[-1]:
            covers += [flatten, reshape]
            given, weights, shape = flatten.inputs[0], reshape.outputs[0], whole
    if len(shape) < 3:
        return None
    scores, last = _scores(given, facts), _mixing(weights, covers, facts)
    if scores is None or last is None:
        if shape[-1] == shape[-2] and not fixed(shape[-1]):
            raise Left("its scores or weights pass through an operator that pack cannot follow")
        return None
    if len(shape) != 4 or shape[2] != shape[3]:
        raise Left("its scores are not [batch, heads, steps, steps] for every input")
    if facts.dtype(given) != FLOAT:
        raise Left("it is not float32")
    covers += scores.nodes
    for output in (output for node in covers for output in node.outputs):
        users = set(output.consumers()) - {*covers, last}
        if any(kind(node) != "Shape" for node in users) or output.is_graph_output():
            raise Left("its scores or weights are used elsewhere")
    q, k = (_unscaled(x, scores, facts) for x in operands(scores.product, 2))
    v, dims = operands(last, 2)[1], facts.dims(q)
    if dims[:3] != shape[:3] or facts.dims(v) != dims:
        raise Left("its queries and values differ in shape")
    if facts.dims(k) != [*dims[:2], dims[3], dims[2]]:
        raise Left("its queries and keys differ in shape")
    heads, head_size = fixed_size(dims[1]), fixed_size(dims[3])
    layout = (BATCH, Axis("", heads), STEPS, Axis("", head_size))
    reads = [(q, layout), (k, (*layout[:2], layout[3], STEPS)), (v, layout)]
    sizes, arithmetic = {"B": dims[0], "T": dims[2]}, (scores.scale, scores.factors)
    return FoundAttention(
        last, reads, [layout], sizes, heads, head_size, *arithmetic, tuple(scores.terms), covers
    )


def _scores(value: ir.Value, facts: Facts, depth: int = 0) -> _Scores | None:
    """Back from the softmax, to the product."""
    node = value.producer()
    if node is None or depth > _LONGEST_CHAIN or facts.observed(value) is not None:
        return None
    if kind(node) == "MatMul":
        return _Scores(node, [node])
    for index, x in enumerate(node.inputs if kind(node) in _ON_SCORES else ()):
        if x and facts.shape(x) == facts.shape(value) and (scores := _scores(x, facts, depth + 1)):
            scores.nodes.append(node)
            return scores if _take_in(node, index, scores, facts) else None
    return None


def _take_in(node: ir.Node, index: int, scores: _Scores, facts: Facts) -> bool:
    """Notes what the node does to its input `index`, if a scale and a bias can do the same."""
    others = [x for i, x in enumerate(node.inputs) if i != index and x is not None]
    steps, number = facts.dims(node.outputs[0])[-1], _number(others[-1], facts) if others else None
    if kind(node) == "Add":
        scores.terms.append(Term("add", operand(facts, others[0], steps)))
    elif kind(node) == "Where" and index and number is not None and number <= MASK_FILL:
        mask = operand(facts, others[0], steps)
        scores.terms.append(Term("fill unless" if index == 1 else "fill if", mask, number))
    elif kind(node) == "Max" and len(others) == 1 and number == LOWEST:
        scores.terms += [Term("clamp", others[0], LOWEST)] * bool(scores.terms)
    else:
        return _passes_on(node, facts) or (not scores.terms and _scales(node, index, scores, facts))
    return True


def _scales(node: ir.Node, index: int, scores: _Scores, facts: Facts) -> bool:
    """Notes it if the node multiplies its input `index` by a single number."""
    if kind(node) != "Mul" and (kind(node), index) != ("Div", 0):
        return False
    factor, power = operands(node, 2)[1 - index], 1 if kind(node) == "Mul" else -1
    if any(size != 1 for size in facts.shape(factor) or ()) or facts.observed(factor) is None:
        return False
    literal = facts.literal(factor)
    if literal is not None and literal.item() and math.isfinite(literal.item()):
        scores.scale *= literal.item() ** power
    else:
        scores.factors.append((factor, power))
    return True


def _unscaled(x: ir.Value, scores: _Scores, facts: Facts) -> ir.Value:
    if (node := x.producer()) is not None:
        for index, source in enumerate(operands(node, 2)):
            if facts.shape(source) == facts.shape(x) and _scales(node, index, scores, facts):
                return source
    return x


def _mixing(weights: ir.Value, covers: list[ir.Node], facts: Facts) -> ir.Node | None:
    """On from the softmax, to the product with the values."""
    while True:
        users = {kind(node): node for node in weights.consumers() if kind(node) != "Shape"}
        if "MatMul" in users:
            return users["MatMul"] if users["MatMul"].inputs[0] is weights else None
        if set(users) == {"IsNaN", "Where"}:  # Zeros for a query with every key shut.
            node, test = users["Where"], users["IsNaN"]
            condition, fill, otherwise = node.inputs
            if (condition, _number(fill, facts), otherwise) != (test.outputs[0], 0, weights):
                return None
            covers.append(test)
        elif len(users) != 1 or not _passes_on(node := next(iter(users.values())), facts):
            return None
        covers.append(node)
        weights = node.outputs[0]


def _passes_on(node: ir.Node, facts: Facts) -> bool:
    if kind(node) == "Dropout":
        training = operands(node, 3)[2]
        return training is None or _number(training, facts) == 0
    same_type = facts.dtype(operands(node, 1)[0]) == facts.dtype(node.outputs[0])
    return kind(node) in ("Identity", "Cast") and same_type


def _number(value: ir.Value | None, facts: Facts) -> float | None:
    array = facts.constant(value)
    return float(np.asarray(array).item()) if array is not None and array.size == 1 else None
