"""Takes out a sort of the batch by length that is undone afterwards, as PyTorch's is."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts, Size, fixed
from onnxseq.graph.building import Op
from onnxseq.model.editor import take_over
from onnxseq.model.nodes import attribute, behind, kind, needed, operands
from onnxseq.ops.rnn.standard import CELLS
from onnxseq.packing.rules import ELEMENTWISE, RESHAPES


def drop_sort(op: Op, sort: ir.Node, facts: Facts) -> bool:
    """Only if every node between the sort and its inverse treats the rows alike."""
    lengths, (ranked, order) = operands(sort, 1)[0], sort.outputs
    shape, orders = facts.shape(lengths), facts.arrays(order)
    if orders is None or shape is None or len(shape) != 1 or facts.shape(order) != shape:
        return False
    batch = shape[0]
    if fixed(batch) or sort.graph is None:
        return False

    def is_inverse(value: ir.Value) -> bool:
        arrays = facts.arrays(value) if value in of_order else None
        return arrays is not None and all(map(np.array_equal, arrays, map(np.argsort, orders)))

    is_sorted, of_order, gathers = {ranked}, {order}, []
    for node in sort.graph:
        inputs = set(needed(node))
        if kind(node) == "Shape" or not inputs & (is_sorted | of_order):
            continue
        x, indices = operands(node, 2)
        if kind(node) == "Gather" and indices in of_order and x not in of_order:
            undoes = x in is_sorted
            fits = is_inverse(indices) if undoes else behind(indices, "Cast") is order
            if not fits or facts.dims(x)[attribute(node, "axis", 0)] != batch:
                return False
            gathers.append(node)
            is_sorted.update(() if undoes else node.outputs)
        elif not inputs & is_sorted:
            of_order.update(node.outputs)
        elif inputs & of_order or not _treats_rows_alike(node, is_sorted, batch, facts):
            return False
        else:
            is_sorted.update(node.outputs)
    if any(value.is_graph_output() for value in is_sorted | of_order):
        return False
    for node in gathers:
        take_over(op, node.outputs[0], operands(node, 1)[0])
    take_over(op, ranked, lengths)
    return True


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
        before = [np.prod(dims[: dims.index(batch)], axis=0) for dims in (shape, result)]
        return bool(np.all(before[0] == before[1]))
    if kind(node) in ("Concat", "Split", "Gather"):
        return shape[attribute(node, "axis", 0)] != batch
    if kind(node) == "MatMul":
        return shape[-1] != batch and facts.is_weight(inputs[1])
    return kind(node) in (*ELEMENTWISE, *CELLS, "Transpose")
