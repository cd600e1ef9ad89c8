"""Finds a sort of the batch by length that is undone afterwards, as PyTorch's is."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxseq.analysis.algebra import Size, fixed, product
from onnxseq.analysis.facts import Facts
from onnxseq.model.for_training import is_idle
from onnxseq.model.nodes import ELEMENTWISE, RESHAPES, attribute, behind, kind, needed, operands
from onnxseq.ops.rnn.standard import CELLS

Shortcut = tuple[ir.Value, ir.Value]  # a value, and the one that can stand for it


def needless_sorts(nodes: Sequence[ir.Node], facts: Facts) -> list[Shortcut]:
    given = (lengths for n in nodes if kind(n) in CELLS and (lengths := operands(n, 5)[4]))
    sorts = dict.fromkeys(behind(lengths, "Cast", "Identity").producer() for lengths in given)
    return [
        pair for sort in sorts if sort and kind(sort) == "TopK" for pair in _bypass(sort, facts)
    ]


def _bypass(sort: ir.Node, facts: Facts) -> list[Shortcut]:
    """Nothing, unless every node between the sort and its inverse treats the rows alike."""
    lengths, (ranked, order) = operands(sort, 1)[0], sort.outputs
    shape = facts.shape(lengths)
    if shape is None or len(shape) != 1 or facts.shape(order) != shape or fixed(shape[0]):
        return []
    is_sorted, of_order, shortcuts = {ranked}, {order}, [(ranked, lengths)]
    for node in sort.graph or ():
        inputs, batch = set(needed(node)), facts.dims(order)[0]
        if kind(node) == "Shape" or not inputs & (is_sorted | of_order):
            continue
        x, indices = operands(node, 2)
        if kind(node) == "Gather" and indices in of_order and x not in of_order:
            undoes, rows = x in is_sorted, facts.dims(x)[attribute(node, "axis", 0)]
            fits = _is_inverse(indices, order, facts) if undoes else _plain(indices) is order
            if not undoes and any(rows in (facts.shape(s) or ()) for s in facts.sources(x)):
                rows = facts.equate(rows, batch)  # The caller gives one length for each row.
            if not fits or rows != facts.dims(order)[0]:
                return []
            shortcuts.append((node.outputs[0], x))
            is_sorted.update(() if undoes else node.outputs)
        elif not inputs & is_sorted:
            of_order.update(node.outputs)
        elif inputs & of_order or not _treats_rows_alike(node, is_sorted, batch, facts):
            return []
        else:
            is_sorted.update(node.outputs)
    return [] if any(value.is_graph_output() for value in is_sorted | of_order) else shortcuts[::-1]


def _plain(indices: ir.Value) -> ir.Value:
    return behind(indices, "Cast", "Identity")


def _is_inverse(indices: ir.Value, order: ir.Value, facts: Facts) -> bool:
    """Whether it is `argsort(order)`, or 0, 1, 2 and on scattered to `order`."""
    node = (indices := _plain(indices)).producer()
    if node is None or facts.shape(indices) != facts.shape(order):
        return False
    first, places, updates = operands(node, 3)
    if kind(node) == "TopK":
        is_ascending = not attribute(node, "largest", 1) and attribute(node, "sorted", 1)
        return bool(is_ascending) and indices is node.outputs[1] and _plain(first) is order
    is_scatter = kind(node) in ("ScatterElements", "ScatterND")
    if not is_scatter or attribute(node, "reduction", "none") != "none":
        return False
    counting = behind(updates, "Cast", "Identity", "Expand", *RESHAPES).producer()
    if counting is None or kind(counting) != "Range":
        return False
    start, _, delta = (facts.constant(x) for x in counting.inputs)
    is_whole = facts.shape(counting.outputs[0]) == facts.shape(order)
    return (start, delta) == (0, 1) and is_whole and behind(places, "Cast", *RESHAPES) is order


def _treats_rows_alike(node: ir.Node, is_sorted: set[ir.Value], batch: Size, facts: Facts) -> bool:
    inputs = [x for x in node.inputs if x is not None]
    if any(batch not in (facts.shape(y) or ()) for y in node.outputs if y.name):
        return False
    for x in inputs:
        count = (facts.shape(x) or []).count(batch)
        if count != 1 if x in is_sorted else count and not facts.is_zero(x):
            return False
    shape, result = facts.dims(inputs[0]), facts.shape(node.outputs[0]) or []
    if kind(node) in RESHAPES and batch in shape:
        return product(*shape[: shape.index(batch)]) == product(*result[: result.index(batch)])
    if kind(node) in ("Concat", "Split", "Gather"):
        return shape[attribute(node, "axis", 0)] != batch
    if kind(node) == "MatMul":
        return shape[-1] != batch and facts.is_weight(inputs[1])
    return kind(node) in (*ELEMENTWISE, *CELLS, "Transpose") or is_idle(node)
