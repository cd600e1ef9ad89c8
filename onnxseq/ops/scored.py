"""What the CTC and CRF operators share: a ragged batch with a score for each class at each step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from onnxseq.graph import checks
from onnxseq.graph.building import Op, dims, rank, reshape
from onnxseq.graph.definition import Operator
from onnxseq.ops.sequences import split

NOTHING = -1  # in place of a label or a tag
_INTEGERS = ("lengths", "tags", "targets", "target_lengths")
_SCORES = "x of shape [total steps, classes]"


class Scored(Operator):
    dtypes = ("float32",)

    def label(self) -> str:
        return type(self).__name__

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        self.expect(len(dtypes) <= len(self.inputs), f"inputs {self.inputs}", len(dtypes))
        for name, dtype in zip(self.inputs, dtypes, strict=False):
            wanted = "int64" if name in _INTEGERS else "float32"
            self.expect(dtype in (None, wanted), f"{name} of type {wanted}", dtype)

    def sequences(self, x: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        self.expect(x.ndim == 2, _SCORES)
        return split(self, x, lengths)

    def checked_lengths(self, op: Op, x: Value, lengths: Value) -> Value:
        self.expect(rank(x) == 2, _SCORES)
        self.expect(rank(lengths) == 1, "int64 lengths of rank 1")
        return checks.checked_lengths(op, x, lengths, self.label())

    def unless(self, op: Op, lengths: Value, wrong: Value, expected: str) -> Value:
        """`lengths`, or a failed run if any of `wrong` is true."""
        return checks.guard(op, lengths, checks.any_of(op, wrong), self.label(), expected)

    def unless_shaped(self, op: Op, lengths: Value, x: Value, shape: Value, expected: str) -> Value:
        self.expect(dims(shape) == [rank(x)], expected)
        return self.unless(op, lengths, op.Not(op.Equal(op.Shape(x), shape)), expected)


def after(op: Op, checked: Value, x: Value) -> Value:
    """`x`, once the lengths have passed their checks, so that no other node fails first."""
    zero = op.Min(op.ReduceSum(checked, keepdims=0), 0)
    return reshape(op, x, op.Add(op.Shape(x), zero), dims(x))


def is_usable(*scores: np.ndarray) -> bool:
    """A score may be -inf, which rules something out, but neither NaN nor +inf."""
    return all((array < np.inf).all() for array in scores)
