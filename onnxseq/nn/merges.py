"""Layers that merge a table into one tensor."""

from __future__ import annotations

from functools import reduce
from typing import ClassVar

import onnx_ir as ir

from onnxseq.graph import checks, segments
from onnxseq.graph.building import BOOL, FLOAT, Dim, cast, dims, shaped, size, vector
from onnxseq.nn.flow import Flow, Flows, Refusal, one_tensor, table
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope


class _Elementwise(Layer):
    _op_type: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()

    def _build(self, scope: Scope, x: Flows) -> Flows:
        entries = _alike(scope, x)
        if entries[0].dtype == BOOL:
            raise Refusal("expected numbers, got bool")
        return reduce(lambda a, b: self._combine(scope, a, b), entries)

    def _combine(self, scope: Scope, a: Flow, b: Flow) -> Flow:
        lengths = a.lengths and b.lengths and scope.same_lengths(a.lengths, b.lengths)
        pairs = list(zip(dims(a.value), dims(b.value), strict=True))
        # One operand keeps its full shape, so the other need not be copied out to it.
        spread = [i for i, pair in enumerate(pairs) if 1 in pair]
        if a.compact is not None and b.compact is None:
            a, b = b, a
        right = b.value if b.compact is None or spread else b.compact
        left = _matched(scope, a, b, right, skip=spread)
        if lengths is not None and lengths is not a.lengths:
            left = _after(scope, left, lengths)
        shape = [q if p == 1 else p for p, q in pairs]
        return Flow(
            shaped(getattr(scope.op, self._op_type)(left, right), shape), lengths, a.stacked
        )


class Add(_Elementwise):
    """The sum of a table's entries. They have one shape, except for axes fixed at size 1."""

    _op_type = "Add"


class Multiply(_Elementwise):
    """The elementwise product of a table's entries, which are shaped as for Add."""

    _op_type = "Mul"


class Join(Layer):
    """Concatenates a table's entries along `axis`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis)
        self._expect_integers(axis=axis)
        self._axis = axis

    def _build(self, scope: Scope, x: Flows) -> Flows:
        first, *others = entries = _alike(scope, x)
        axis = scope.axis(first, self._axis)
        in_time = first.lengths is not None and axis == 0
        values, lengths = [first.value], first.lengths
        for other in others:
            value = _matched(scope, other, first, first.value, skip=[axis])
            if lengths is not None and other.lengths is not None and not in_time:
                lengths = scope.same_lengths(lengths, other.lengths)
                value = value if lengths is other.lengths else _after(scope, value, lengths)
            values.append(value)
        shape: list[Dim] = dims(first.value)
        shape[axis] = sum((dims(other.value)[axis] for other in others), shape[axis])
        joined = shaped(scope.op.Concat(*values, axis=axis), shape)
        return (
            _interleave(scope, joined, entries) if in_time else Flow(joined, lengths, first.stacked)
        )


def _interleave(scope: Scope, joined: ir.Value, entries: list[Flow]) -> Flow:
    """`joined` holds one batch after another. Brings the parts of each sequence together."""
    op = scope.op
    first, *others = (entry.lengths for entry in entries if entry.lengths is not None)
    for other in others:
        scope.link_sizes(dims(first)[0], dims(other)[0])
        first = checks.one_per_sequence(op, first, other, scope.label, "each entry")
    parts = op.Concat(*(op.Unsqueeze(lengths, [0]) for lengths in (first, *others)), axis=0)
    starts = op.Reshape(
        segments.starts_of(op, op.Reshape(parts, [-1])), op.Shape(parts), allowzero=1
    )
    by_sequence = (op.Reshape(op.Transpose(matrix), [-1]) for matrix in (starts, parts))
    y = shaped(op.Gather(joined, segments.runs(op, *by_sequence)), [None, *dims(joined)[1:]])
    return Flow(y, shaped(op.ReduceSum(parts, [0], keepdims=0), dims(first)))


def _alike(scope: Scope, x: Flows) -> list[Flow]:
    entries = [one_tensor(entry) for entry in table(x)]
    if not entries:
        raise Refusal("expected a table with at least one entry")
    if len({entry.lengths is None for entry in entries}) > 1:
        raise Refusal(
            "expected entries that all have steps, or none. "
            "Replicate(None) gives a value per sequence to each of its steps"
        )
    if {entry.dtype for entry in entries} == {FLOAT, ir.DataType.DOUBLE}:
        entries = [
            e if e.dtype == FLOAT else e.holding(cast(scope.op, e.value, FLOAT)) for e in entries
        ]
    if len({(entry.dtype, entry.rank) for entry in entries}) > 1:
        got = ", ".join(f"{entry.dtype.numpy()} of rank {entry.rank}" for entry in entries)
        raise Refusal(f"expected entries of one type and rank, got {got}")
    return entries


def _matched(scope: Scope, a: Flow, b: Flow, b_value: ir.Value, skip: list[int]) -> ir.Value:
    """`a.value`, once it is known to have the sizes of `b`. ONNX would broadcast a stray 1."""
    op, value = scope.op, a.value
    for axis, (mine, theirs) in enumerate(zip(dims(a.value), dims(b.value), strict=True)):
        if axis in skip or (axis == 0 and a.lengths is not None) or scope.link_sizes(mine, theirs):
            continue
        wanted = vector(op, theirs) if isinstance(theirs, int) else size(op, b_value, axis)
        wrong = op.Not(op.Equal(size(op, a.value, axis), wanted))
        expected = "entries of the same size on axis " + str(axis - a.stacked)
        if a.stacked and axis == 0:
            expected = "entries with one row per sequence"
        value = checks.guard_tensor(op, value, wrong, scope.label, expected)
    return value


def _after(scope: Scope, value: ir.Value, lengths: ir.Value) -> ir.Value:
    """`value`, once the checks on `lengths` have passed, so that their message comes first."""
    op = scope.op
    return checks.guard_tensor(op, value, op.Less(lengths, 0), scope.label, checks.NOT_NEGATIVE)
