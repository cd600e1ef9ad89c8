"""Rebuilds a model for one row as one for a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.errors import Left
from onnxseq.graph.building import size
from onnxseq.model.editor import drop_unused, editing, hand_out
from onnxseq.model.finishing import finished, output_ranks
from onnxseq.model.nodes import describe, kind, needed
from onnxseq.model.normalise import normalised_for_later
from onnxseq.packing.batch.rules import stack_results
from onnxseq.packing.batch.stack import Stacks
from onnxseq.packing.branches.conditions import may_change_rank, settle
from onnxseq.packing.contrib import spell_out
from onnxseq.runtime.feeds import Feeds

SYMBOL = "batch"


class Freed(NamedTuple):
    model: onnx.ModelProto
    #: The batch's axis in each input and output that has one.
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


def free_batch(source: onnx.ModelProto, cases: Cases, sample: Feeds | None) -> Freed:
    """For a model that has a `cases.fixed_batch`. `Left` says why it has to keep it."""
    model = normalised_for_later(source)

    def learn() -> Facts:
        return Facts(model, cases.probes(sample), strict=True)

    drop_unused(model)
    settle(model, learn)
    spell_out(model, learn)
    facts, graph = learn(), model.graph
    inputs = {x: cases.fixed_batch[x.name] for x in graph.inputs if x.name in cases.fixed_batch}
    ranks = output_ranks(model, facts.shape)
    with editing(model, "batch") as op:
        stacks = Stacks(op, facts, size(op, *next(iter(inputs.items()))))
        for x, axis in inputs.items():
            stacks.put_at(x, x, axis)
        for node in graph:
            _stack(node, stacks)
        outputs = {str(y.name): _axis_of(y, stacks) for y in graph.outputs if y in stacks}
        for y in dict.fromkeys(y for y in graph.outputs if y in stacks):
            hand_out(op, y, stacks.get_at(y, outputs[str(y.name)]))
    if not outputs:
        raise Left("no output depends on the row")
    for value in (y for node in graph for y in node.outputs):
        value.shape = None  # Each was worked out for one row.
    result = finished(model, source, ranks)
    for ports, axes in ((result.graph.input, cases.fixed_batch), (result.graph.output, outputs)):
        for port in (port for port in ports if port.name in axes):
            port.type.tensor_type.shape.dim[axes[port.name]].dim_param = SYMBOL
    return Freed(result, cases.fixed_batch, outputs)


def _stack(node: ir.Node, stacks: Stacks) -> None:
    try:
        if kind(node) in ("If", "Loop", "Scan"):
            raise Left("holds nodes that are not known to treat each row by itself")
        if may_change_rank(node, stacks.facts):
            raise Left("may give a result of another rank for other inputs")
        if any(x in stacks for x in needed(node)):
            stack_results(node, stacks)
    except Left as why:
        raise Left(f"{describe(node)} {why}") from None


def _axis_of(output: ir.Value, stacks: Stacks) -> int:
    """One row must give the shape that it gave, so the batch can only take the place of a 1."""
    if (axis := stacks.axes[output]) is not None:
        return axis
    if 0 not in stacks.ones(output):
        raise Left(f"the output {output.name} has no axis for it")
    return 0
