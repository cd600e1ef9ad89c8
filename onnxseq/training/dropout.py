"""Turns a model's dropout on, with masks that a seed and the step number decide.

A runtime's own generator lives in its session, so a resumed run would draw other masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, cast, constant, rank
from onnxseq.graph.emit import emit
from onnxseq.model.editor import editing, replace
from onnxseq.model.for_training import DETACHED, is_detach
from onnxseq.model.nodes import is_used, kind, operands
from onnxseq.model.operators import operator_of
from onnxseq.model.protos import nodes_in_subgraphs
from onnxseq.ops.dropout import MOST_AXES, Dropping, SeededDropout, dropped, kept_of

_MOST_PER_NODE = 2


def activate(model: ir.Model, step: ir.Value, seed: int) -> None:
    count = _MOST_PER_NODE * len(model.graph)
    keys = iter(np.random.SeedSequence(seed).generate_state(count, np.uint64).view(np.int64))
    for node in list(model.graph):
        operator = operator_of(node, model.opset_imports)
        if isinstance(operator, Dropping) and operator.drops:
            with editing(model, "dropout", before=node) as op:
                seeds = partial(_next_seed, op, step, keys)
                replace(op, node, [operator.with_dropout(op, seeds, *node.inputs)])
        elif kind(node) == "Dropout" and not is_detach(node):
            with editing(model, "dropout", before=node) as op:
                replace(op, node, _seeded(op, node, _next_seed(op, step, keys)))


def drops_in_subgraphs(model: onnx.ModelProto) -> bool:
    """A subgraph's gradient runs it again, so `activate` leaves these off."""
    dropouts = (node for node in nodes_in_subgraphs(model) if node.op_type == "Dropout")
    return any(DETACHED not in (entry.key for entry in node.metadata_props) for node in dropouts)


def deactivate(model: ir.Model) -> None:
    """Also those that an input, its default or a constant turns on."""
    for node in model.graph:
        if kind(node) == "Dropout":
            node.resize_inputs(1)


def _next_seed(op: Op, step: ir.Value, keys: Iterator[np.int64]) -> ir.Value:
    return op.Add(step, constant(op, next(keys)))


def _seeded(op: Op, node: ir.Node, seed: ir.Value) -> list[ir.Value]:
    x, ratio = operands(node, 2)
    ratio = constant(op, 0.5, FLOAT) if ratio is None else cast(op, ratio, FLOAT)
    is_plain = x.dtype == FLOAT and x.shape is not None and rank(x) <= MOST_AXES
    if is_plain and ratio.shape == [] and not any(map(is_used, node.outputs[1:])):
        return [emit(op, SeededDropout(), x, seed, ratio)]
    kept = kept_of(op, x, seed, ratio)
    return [dropped(op, x, kept, ratio), kept]
