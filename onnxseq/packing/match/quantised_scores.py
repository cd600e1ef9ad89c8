"""Finds attention whose scores or weights are quantised.

Our operator does not round them, so these nodes stay as they are, on padded tensors. But they give
a shut key no weight, so everything around them can be packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import onnx_ir as ir

from onnxseq.analysis.algebra import fixed, number
from onnxseq.analysis.dataflow import MASK_FILL, SHUT
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Axis, Layout
from onnxseq.errors import Left
from onnxseq.model.nodes import attribute, behind, kind, microsoft, operands
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import UNLIKE, StaysPadded, fixed_size, term_of
from onnxseq.packing.match.formulas import Grid
from onnxseq.packing.match.masking import Term, masking_of
from onnxseq.packing.match.operands import Scale
from onnxseq.packing.match.scores import number_in

_WHY = "its scores are quantised, so only the nodes around it are packed"
# Which input of a product is its second operand, and which the zero point of its first.
_PRODUCTS: dict[str, tuple[int, int | None]] = {
    "MatMul": (1, None),
    "MatMulInteger": (1, 2),
    "QLinearMatMul": (3, 2),
    **dict.fromkeys(microsoft("MatMulIntegerToFloat"), (1, 4)),
}
_VIEWS = ("Identity", "Flatten", "Reshape")
_ON_SCORES = (*_VIEWS, "Add", "Mul", "Div", "Where", "Cast", "QuantizeLinear", "DequantizeLinear")
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def find(softmax: ir.Node, assembly: Assembly) -> StaysPadded | None:
    """None unless it is such an attention."""
    facts, given = assembly.facts, operands(softmax, 1)[0]
    is_last = attribute(softmax, "axis", -1) in (-1, len(facts.shape(given) or ()) - 1)
    before, after = _from_product(given, facts), _to_product(softmax, facts)
    if not (is_last and before and after):
        return None
    if not any(word in n.op_type for n in (*before, *after) for word in ("Linear", "Integer")):
        return None
    shape, last = facts.dims(before[0].outputs[0]), after[-1]
    if len(shape) != 4 or shape[2] != shape[3]:
        raise Left("its scores are not [batch, heads, steps, steps] for every input")
    core = [softmax, *before, *after]
    for y in (node.outputs[0] for node in core[:-1]):
        if y.is_graph_output() or any(kind(n) != "Shape" for n in set(y.consumers()) - set(core)):
            raise Left("its scores or weights are used elsewhere")
    sides = [_operand(before[0], 0), _operand(before[0], 1), _operand(last, 1)]
    q, k, v = (_as_stored(x, core, facts) for x in sides)
    heads, width, mixed = (fixed_size(n) for n in (shape[1], facts.dims(q)[-1], facts.dims(v)[-1]))
    expected = [[*shape[:3], width], [*shape[:2], width, shape[3]], [*shape[:3], mixed]]
    if [facts.dims(x) for x in (q, k, v)] != expected:
        raise Left(UNLIKE)
    # onnxruntime multiplies integers only where the product has its quantisers beside it.
    (reader, *others) = last.outputs[0].consumers() or [last]
    if not others and not last.outputs[0].is_graph_output() and _is_in_bytes(reader, facts):
        core.append(last := reader)
    lead = (BATCH, Axis("", heads))
    result = (*lead, STEPS, Axis("", mixed))
    reads = [
        (q, (*lead, STEPS, Axis("", width))),
        (k, (*lead, Axis("", width), STEPS)),
        (v, result),
    ]
    grid = Grid(shape[0], shape[2], shape[3], number(0))
    terms = _terms(before, (*lead, Axis("Q"), Axis("K")), grid, facts)
    return StaysPadded(
        last,
        reads,
        [result],
        heads=heads,
        key_heads=heads,
        head_size=width,
        scale=Scale(),
        why=_WHY,
        terms=terms,
        masking=masking_of(terms, assembly.reader(grid), heads),
        inner=[node for node in core if node is not last],
    )


def _operand(product: ir.Node, side: int) -> ir.Value:
    return operands(product, 4)[side and _PRODUCTS[kind(product)][0]]


def _as_stored(x: ir.Value, core: list[ir.Node], facts: Facts) -> ir.Value:
    node = x.producer()
    if node is None or len(x.uses()) > 1 or x.is_graph_output() or not _is_in_bytes(node, facts):
        return x
    core.append(node)
    return operands(node, 1)[0]


def _is_in_bytes(node: ir.Node, facts: Facts) -> bool:
    """Whether it goes to or from bytes, by one fixed scale."""
    if kind(node) not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    x, scale = operands(node, 2)
    has_bytes = facts.dtype(x) in _BYTES or facts.dtype(node.outputs[0]) in _BYTES
    return has_bytes and number_in(scale, facts) is not None


def _from_product(value: ir.Value, facts: Facts) -> list[ir.Node]:
    """The nodes from the product of queries and keys up to `value`, or none."""
    nodes: list[ir.Node] = []
    while (node := value.producer()) and kind(node) in (*_PRODUCTS, *_ON_SCORES):
        nodes.insert(0, node)
        if kind(node) in _PRODUCTS:
            return nodes
        last = (facts.shape(value) or [None])[-1]
        scores = [x for x in node.inputs if x and facts.observed(x) is None and facts.shape(x)]
        if len(scores) != 1 or facts.dims(scores[0])[-1] != last or fixed(last) == 1:
            break
        if kind(node) not in _VIEWS and facts.dims(scores[0]) != facts.dims(value):
            break
        value = scores[0]
    return []


def _terms(nodes: Sequence[ir.Node], scores: Layout, grid: Grid, facts: Facts) -> list[Term]:
    """The masks. Before the first, it does not matter how the scores are scaled or rounded."""
    terms: list[Term] = []
    for previous, node in pairwise(nodes):
        x, name = previous.outputs[0], kind(node)
        others = [other for other in node.inputs if other is not None and other is not x]
        fill = number_in(others[-1], facts) if others else None
        is_reshaped = len(facts.dims(x)) != 4 or facts.dims(x) != facts.dims(nodes[0].outputs[0])
        if name == "Add" and not is_reshaped:
            terms.append(term_of("add", others[0], scores, 1, facts, grid.sizes))
        elif name == "Where" and not is_reshaped and fill is not None and fill <= MASK_FILL:
            how: Any = "fill unless" if node.inputs[1] is x else "fill if"
            terms.append(term_of(how, others[0], scores, fill, facts, grid.sizes))
        elif name == "QuantizeLinear" and terms:
            _expect_shut_after(node, terms, facts)
        elif not (name in _VIEWS or _keeps_the_mask(node, previous, facts)) and (
            terms or name in ("Add", "Where") or any(set(facts.dims(y)) - {1} for y in others)
        ):
            raise Left("its scores pass through an operator that pack cannot follow")
    return terms


def _keeps_the_mask(node: ir.Node, previous: ir.Node, facts: Facts) -> bool:
    if kind(node) == "Cast":
        return facts.dtype(previous.outputs[0]) == facts.dtype(node.outputs[0])
    source = behind(previous.outputs[0], *_VIEWS).producer()
    if (kind(source), kind(node)) != ("QuantizeLinear", "DequantizeLinear") or source is None:
        return False
    pairs = zip(operands(source, 3)[1:], operands(node, 3)[1:], strict=True)
    return all(_is_same(a, b, facts) for a, b in pairs)


def _expect_shut_after(quantiser: ir.Node, terms: Sequence[Term], facts: Facts) -> None:
    """Neither its range nor its step may take a shut key's score back to the others."""
    _, scale, zero = operands(quantiser, 3)
    step, dtype = number_in(scale, facts), facts.dtype(quantiser.outputs[0])
    offset = 0 if zero is None else number_in(zero, facts)
    weakest = max(-SHUT, *(_step_of(term, facts) for term in terms))
    if step is None or offset is None or dtype is None or not dtype.is_integer():
        raise Left("its masked scores are not quantised to integers by one fixed scale")
    if not ((dtype.min - offset) * step <= SHUT and step <= 1.5 * weakest):
        raise Left("its mask is quantised, so that the padding may get a weight")


def _step_of(term: Term, facts: Facts) -> float:
    """The least that it takes from a score, if it takes anything."""
    source = None if term.value is None else term.value.producer()
    is_quantised = source is not None and kind(source) == "DequantizeLinear"
    return (
        (number_in(operands(source, 2)[1], facts) or 0) if source and is_quantised else -term.number
    )


def _to_product(softmax: ir.Node, facts: Facts) -> list[ir.Node]:
    """The nodes after it up to the product with the values, or none unless each keeps a 0."""
    #: What stands for 0 in each form of the weights. None is 0 itself.
    zeros: dict[ir.Value, ir.Value | None] = {softmax.outputs[0]: None}
    nodes: list[ir.Node] = []
    for node in softmax.graph or ():
        name, (x, first, second) = kind(node), operands(node, 3)
        if name == "Shape" or not zeros.keys() & set(node.inputs):
            continue
        nodes.append(node)
        y, is_float = node.outputs[0], x in zeros and zeros[x] is None
        if name in _PRODUCTS:
            place = _PRODUCTS[name][1]
            zero = None if place is None else operands(node, place + 1)[place]
            is_whole = len(facts.shape(x) or ()) == 4 and _operand(node, 1) not in zeros
            return nodes if x in zeros and is_whole and _is_same(zeros[x], zero, facts) else []
        is_view = name in _VIEWS or (name == "Cast" and facts.dtype(x) == facts.dtype(y))
        if is_view and x in zeros and facts.dims(y)[-1:] == facts.dims(x)[-1:]:
            zeros[y] = zeros[x]
        elif name == "QuantizeLinear" and is_float:
            zeros[y] = second
        elif name == "DynamicQuantizeLinear" and is_float:
            zeros[y] = node.outputs[2]
        elif name == "DequantizeLinear" and x in zeros and _is_same(zeros[x], second, facts):
            zeros[y] = None
        elif name == "Where" and x.producer() in nodes and number_in(first, facts) == 0:
            zeros[y] = zeros[second]  # For a query with every key shut.
        elif name != "IsNaN":
            break
    return []


def _is_same(a: ir.Value | None, b: ir.Value | None, facts: Facts) -> bool:
    numbers = [0 if x is None else number_in(x, facts) for x in (a, b)]
    return a is b or (numbers[0] is not None and numbers[0] == numbers[1])
