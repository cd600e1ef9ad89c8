"""Finds the standard LSTM, GRU and RNN nodes that ours can stand for, and where ours start."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Axis, Sizes
from onnxseq.errors import Left
from onnxseq.graph.building import FLOAT
from onnxseq.model.nodes import kind, microsoft, needed, operands
from onnxseq.ops.rnn import standard
from onnxseq.packing.match.packable import Packable
from onnxseq.packing.match.slides import FILTERS

KINDS = (*standard.CELLS, *microsoft("DynamicQuantizeLSTM"))
UNPADDING = "FromPadded"


@dataclass(eq=False)
class FoundRecurrence(Packable):
    """Its output at the padding is zero anyway, so packing it loses nothing."""

    sizes: Sizes
    lengths: ir.Value | None


@dataclass(eq=False)
class FoundUnpadding(FoundRecurrence):
    """Our `FromPadded`, with which an exported recurrence starts. It gives the packed steps."""


def unpads_filtered(node: ir.Node) -> bool:
    """Whether it is a `FromPadded` that comes after convolutions or pools of the padded batch."""
    if kind(node) != f"onnxseq.variable_length::{UNPADDING}":
        return False
    seen, pending = set[ir.Node](), [operands(node, 1)[0]]
    while pending:
        if (source := pending.pop().producer()) and not source.domain and source not in seen:
            seen.add(source)
            pending += needed(source) if kind(source) != "Shape" else []
    return any(kind(source) in FILTERS for source in seen)


def find_unpadding(node: ir.Node, facts: Facts) -> FoundUnpadding:
    x, lengths = operands(node, 2)
    batch, steps, *rest = facts.dims(x)
    if not all(map(fixed, rest)):
        raise Left("the size of its steps varies")
    reads = [(x, (BATCH, STEPS, *(Axis("", int(size)) for size in rest)))]
    return FoundUnpadding(node, reads, [None], {"B": batch, "T": steps}, lengths)


def expect_usual(node: ir.Node) -> None:
    if reason := standard.obstacle(node) if kind(node) in standard.CELLS else "it is quantised":
        raise Left(reason)


def find(node: ir.Node, facts: Facts) -> FoundRecurrence:
    x, W, R, B, lengths = operands(node, 5)
    if facts.dtype(x) != FLOAT:
        raise Left("it is not float32")
    if not all(all(map(fixed, facts.dims(w))) for w in (W, R, B) if w is not None):
        raise Left("the sizes of its weights vary")
    (steps, batch, _), (directions, _, width) = facts.dims(x), facts.dims(W)
    if lengths is None and steps == 1:
        raise Left("it runs one step at a time")
    reads = [(x, (STEPS, BATCH, Axis("", int(width))))]
    result = (STEPS, Axis("", int(directions)), BATCH, Axis("", int(facts.dims(R)[2])))
    layouts = [result, None, None][: len(node.outputs)]
    return FoundRecurrence(node, reads, layouts, {"B": batch, "T": steps}, lengths)
