"""A Loop over groups of sequences, each of which can be padded without much waste."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph import segments
from onnxseq.graph.building import BOOL, INT64, Op, constant, largest, shaped, subgraph

_SPREAD = 4  # A group's longest sequence is less than this many times its shortest.
_MOST_WASTE = 3  # padded steps for each real one
_COST_OF_A_TURN = 2**14  # in steps times features


class Group(NamedTuple):
    members: Value  # the indices of its sequences
    lengths: Value
    steps: Value  # the indices of their steps


def pads_cheaply(op: Op, rows: Value, lengths: Value, width: int) -> Value:
    """Whether one group of so many rows costs less than several would."""
    allowed = op.Add(op.Mul(segments.total_of(op, lengths), _MOST_WASTE), _COST_OF_A_TURN // width)
    return op.LessOrEqual(op.Mul(rows, largest(op, lengths)), allowed)


def for_each_group(
    op: Op,
    lengths: Value,
    width: int,
    update: Callable[[Op, Group, Sequence[Value]], list[Value]],
    carried: Sequence[Value],
) -> list[Value]:
    """Longest first, in a number of turns that is logarithmic. Empty sequences are in no group."""
    starts = segments.starts_of(op, lengths)

    def one_turn(op: Op, _: Value, __: Value, waiting: Value, *carried: Value) -> list[Value]:
        is_last = pads_cheaply(op, segments.total_of(op, op.Min(waiting, 1)), waiting, width)
        too_short = op.Where(is_last, 0, op.Div(largest(op, waiting), _SPREAD))
        is_member = op.Greater(waiting, too_short)
        members = shaped(op.Squeeze(op.NonZero(is_member), [0]), [None])
        own = shaped(op.Gather(waiting, members), [None])
        group = Group(members, own, segments.runs(op, op.Gather(starts, members), own))
        waiting = op.Where(is_member, 0, waiting)
        return [_any_steps(op, waiting), waiting, *update(op, group, carried)]

    formals = [
        ir.val("turn", INT64, []),
        ir.val("goes_on", BOOL, []),
        ir.val("waiting", INT64, [None]),
    ]
    formals += [ir.val(f"carried{i}", x.dtype, [None] * 3) for i, x in enumerate(carried)]
    body = subgraph(op, one_turn, formals)
    for output, formal in zip(body.outputs, formals[1:], strict=True):
        output.type = formal.type
    _, *results = op.Loop(
        None, constant(op, True), lengths, *carried, body=body, _outputs=1 + len(carried)
    )
    for result, start in zip(results, carried, strict=True):
        result.type = start.type
    return results


def _any_steps(op: Op, lengths: Value) -> Value:
    return op.Greater(op.ReduceSum(lengths, keepdims=0), 0)
