"""Run-time checks in standard operators.

ONNX has no assert. A Gather whose index is out of range fails the run, though, and onnxruntime
prints the node's name, so the name carries the message. The native kernels use the same form.
"""

from __future__ import annotations

import re

import onnx_ir as ir

from onnxseq.graph.building import INT64, Op, dims, reshape, shaped, size

NOT_NEGATIVE = "lengths that are not negative"
ADD_UP = "lengths that add up to the number of steps"


def check_name(label: str, expected: str) -> str:
    return f"onnxseq check {{{label}: expected {expected}}}"


def failed_check(text: str) -> str | None:
    """The message of the check that `text`, a node's name or an error, speaks of."""
    found = re.search(r"onnxseq check \{(.*?)\}", text)
    return found[1] if found else None


def zeros_unless(op: Op, wrong: ir.Value, label: str, expected: str) -> ir.Value:
    """`int64` zeros shaped like `wrong`, or a failed run if any of it is true."""
    return op.Gather([0], op.Cast(wrong, to=INT64), _name=check_name(label, expected))


def guard(op: Op, counts: ir.Value, wrong: ir.Value, label: str, expected: str) -> ir.Value:
    """`counts`, available once the check has passed. `wrong` is shaped like it, or is one flag."""
    return shaped(op.Add(counts, zeros_unless(op, wrong, label, expected)), dims(counts))


def guard_tensor(op: Op, x: ir.Value, wrong: ir.Value, label: str, expected: str) -> ir.Value:
    """`x` of any type, without a copy, available once the check has passed."""
    zero = op.ReduceSum(zeros_unless(op, wrong, label, expected), keepdims=0)
    return reshape(op, x, op.Add(op.Shape(x), zero), dims(x))


def differs(op: Op, a: ir.Value, b: ir.Value) -> ir.Value:
    """One flag: whether two integer tensors differ anywhere."""
    return any_of(op, op.Not(op.Equal(a, b)))


def any_of(op: Op, flags: ir.Value) -> ir.Value:
    return op.Greater(op.ReduceSum(op.Cast(flags, to=INT64), keepdims=0), 0)


def not_negative(op: Op, lengths: ir.Value, label: str) -> ir.Value:
    return guard(op, lengths, op.Less(lengths, 0), label, NOT_NEGATIVE)


def checked_lengths(op: Op, x: ir.Value, lengths: ir.Value, label: str) -> ir.Value:
    """`lengths`, once they are known to describe the steps of `x`."""
    steps = size(op, x)
    lengths = not_negative(op, lengths, label)
    # Summed as doubles, because huge integers could wrap around to the right total.
    double = ir.DataType.DOUBLE
    total = op.ReduceSum(op.Cast(lengths, to=double), keepdims=1)
    return guard(op, lengths, op.Not(op.Equal(total, op.Cast(steps, to=double))), label, ADD_UP)


def one_per_sequence(
    op: Op, lengths: ir.Value, rows: ir.Value, label: str, name: str = "x"
) -> ir.Value:
    """`lengths`, once `rows` is known to have as many rows."""
    wrong = op.Not(op.Equal(size(op, rows), size(op, lengths)))
    return guard(op, lengths, wrong, label, f"{name} with one row per sequence")
