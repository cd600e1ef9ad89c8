"""CTC's operators, and what they ask of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import Value

from onnxseq.graph.building import Op, rank, size, vector
from onnxseq.graph.definition import operator
from onnxseq.graph.emit import emit
from onnxseq.ops.ctc import decoding, lattice, reference
from onnxseq.ops.scored import Scored, after
from onnxseq.ops.trellis import DOUBLE

Array = np.ndarray
DOMAIN = "onnxseq.ctc"
WIDEST_BEAM = 1024
LARGEST_ALIGNMENT = 2**29  # frames times labels
NO_BLANK = "targets without the blank"
_BLANK = "a blank that is one of the classes"
_ONE_TARGET_EACH = "targets of rank 1, and target_lengths with one entry per sequence"
_TARGETS_ADD_UP = "target_lengths that are not negative, and add up to the number of labels"
_KNOWN_LABELS = "labels from 0 to the last class"
_SMALL_ENOUGH = f"at most {LARGEST_ALIGNMENT} frames times labels in a sequence"
_DY = "dy shaped like the result"


@dataclass(frozen=True)
class _CTC(Scored):
    blank: int = 0

    def __post_init__(self) -> None:
        self.expect_integers("blank")

    def _frames(self, x: Array, lengths: Array) -> tuple[list[Array], int]:
        """The sequences, and the blank as counted from the start."""
        sequences = self.sequences(x, lengths)
        self.expect(-x.shape[1] <= self.blank < x.shape[1], _BLANK)
        return sequences, self.blank % x.shape[1]

    def _lattices(self, x: Array, lengths: Array, targets: Array, counts: Array) -> list[Any]:
        sequences, blank = self._frames(x, lengths)
        self.expect(targets.ndim == 1 and counts.shape == lengths.shape, _ONE_TARGET_EACH)
        self.expect((counts >= 0).all() and sum(counts.tolist()) == len(targets), _TARGETS_ADD_UP)
        self.expect(((targets >= 0) & (targets < x.shape[1])).all(), _KNOWN_LABELS)
        self._check_targets(lengths, targets, counts, blank)
        pairs = zip(sequences, np.split(targets, np.cumsum(counts)), strict=False)
        return [reference.Lattice(frames, target, blank) for frames, target in pairs]

    def _check_targets(self, lengths: Array, targets: Array, counts: Array, blank: int) -> None:
        pass

    def _checked(self, op: Op, x: Value, lengths: Value) -> tuple[Value, Value]:
        """The lengths, and the blank as counted from the start."""
        lengths, classes = self.checked_lengths(op, x, lengths), size(op, x, 1)
        wrong = op.LessOrEqual(classes, max(self.blank, -self.blank - 1))
        blank = vector(op, self.blank) if self.blank >= 0 else op.Add(classes, self.blank)
        return self.unless(op, lengths, wrong, _BLANK), blank

    def _inputs(self, op: Op, values: Sequence[Value]) -> lattice.Inputs:
        x, lengths, targets, counts = values
        lengths, blank = self._checked(op, x, lengths)
        self.expect(rank(targets) == 1, _ONE_TARGET_EACH)
        lengths = self.unless_shaped(op, lengths, counts, op.Shape(lengths), _ONE_TARGET_EACH)
        # Summed as doubles, because huge integers could wrap around to the right total.
        total = op.ReduceSum(op.Cast(vector(op, counts, op.Neg(size(op, targets))), to=DOUBLE))
        wrong = op.Concat(op.Less(counts, 0), op.Not(op.Equal(total, 0.0)), axis=0)
        lengths = self.unless(op, lengths, wrong, _TARGETS_ADD_UP)
        unknown = op.Or(op.Less(targets, 0), op.GreaterOrEqual(targets, size(op, x, 1)))
        lengths = self.unless(op, lengths, unknown, _KNOWN_LABELS)
        return lattice.Inputs(x, lengths, targets, after(op, lengths, counts), blank)


def _joined(decoded: list[reference.Tokens]) -> tuple[Array, Array, Array]:
    pairs = np.array([pair for tokens in decoded for pair in tokens], np.int64).reshape(-1, 2)
    return pairs[:, 0].copy(), pairs[:, 1].copy(), np.array([*map(len, decoded)], np.int64)


@operator(DOMAIN, pools=True)
class CTCLoss(_CTC):
    """Minus the log of the probability of each sequence's target, summed over its alignments.

    `x` holds log probabilities, `[total steps, classes]`. `targets` and `target_lengths` are a
    ragged batch of int64 labels. A target that cannot be aligned gives infinity and a gradient of
    NaN, or with `zero_infinity` zeros for both.
    """

    zero_infinity: bool = False

    def reference(self, x: Array, lengths: Array, targets: Array, target_lengths: Array) -> Array:
        losses = np.array(
            [own.loss() for own in self._lattices(x, lengths, targets, target_lengths)]
        )
        return np.where(self.zero_infinity & (losses == np.inf), 0, losses).astype(x.dtype)

    def lower(self, op: Op, *values: Value) -> Value:
        return lattice.Lattice(op, self._inputs(op, values)).loss(self.zero_infinity)

    def vjp(self, op: Op, dy: Value, *values: Value) -> tuple:
        return (emit(op, CTCLossGrad(self.blank, self.zero_infinity), *values, dy),)


@operator(DOMAIN)
class CTCLossGrad(_CTC):
    """The gradient of `x`, given that of the losses."""

    zero_infinity: bool = False

    def reference(
        self, x: Array, lengths: Array, targets: Array, target_lengths: Array, dy: Array
    ) -> Array:
        lattices = self._lattices(x, lengths, targets, target_lengths)
        self.expect(dy.shape == lengths.shape, _DY)
        parts = [d * own.gradient(self.zero_infinity) for d, own in zip(dy, lattices, strict=True)]
        return np.concatenate([x[:0], *parts]).astype(x.dtype)

    def lower(self, op: Op, *values: Value) -> Value:
        inputs, dy = self._inputs(op, values[:4]), values[4]
        lengths = self.unless_shaped(op, inputs.lengths, dy, op.Shape(inputs.lengths), _DY)
        return lattice.Lattice(op, inputs._replace(lengths=lengths)).gradient(
            dy, self.zero_infinity
        )


@operator(DOMAIN)
class CTCAlign(_CTC):
    """The class of each frame on its target's best alignment, `int64[total steps]`.

    The inputs are those of CTCLoss, and `x` may also hold logits. Of equally good alignments, it
    takes the one that moves on first. A sequence that has none, or has a NaN, gets -1 throughout.
    """

    def reference(self, x: Array, lengths: Array, targets: Array, target_lengths: Array) -> Array:
        lattices = self._lattices(x, lengths, targets, target_lengths)
        return np.array([label for own in lattices for label in own.align()], np.int64)

    def _check_targets(self, lengths: Array, targets: Array, counts: Array, blank: int) -> None:
        self.expect(blank not in targets, NO_BLANK)
        self.expect((lengths * counts <= LARGEST_ALIGNMENT).all(), _SMALL_ENOUGH)

    def lower(self, op: Op, *values: Value) -> Value:
        inputs = self._inputs(op, values)
        lengths = self.unless(op, inputs.lengths, op.Equal(inputs.targets, inputs.blank), NO_BLANK)
        too_large = op.Greater(op.Mul(lengths, inputs.target_lengths), LARGEST_ALIGNMENT)
        lengths = self.unless(op, lengths, too_large, _SMALL_ENOUGH)
        return lattice.Lattice(op, inputs._replace(lengths=lengths)).align()


@operator(DOMAIN)
class CTCGreedy(_CTC):
    """Each frame's best class, without repeats and then without blanks.

    The outputs are int64: the tokens, the frame of its sequence at which each starts, and the
    lengths of both. Ties go to the lower class, and a NaN counts as +inf.
    """

    def reference(self, x: Array, lengths: Array) -> Any:
        sequences, blank = self._frames(x, lengths)
        return _joined([reference.greedy(frames, blank) for frames in sequences])

    def lower(self, op: Op, x: Value, lengths: Value) -> Any:
        lengths, blank = self._checked(op, x, lengths)
        return decoding.greedy(op, after(op, lengths, x), lengths, blank)


@operator(DOMAIN)
class CTCBeamSearch(_CTC):
    """The likeliest tokens that a prefix beam search finds, with the outputs of CTCGreedy.

    `x` holds log probabilities or logits. After each frame, the best `width` prefixes are kept.
    Where a prefix is both kept and reached anew, its frames are those of the likelier of the two.
    A sequence with a NaN or +inf, or with no path, has no tokens.
    """

    width: int = 8

    def __post_init__(self) -> None:
        self.expect_integers("blank", "width")
        self.expect(1 <= self.width <= WIDEST_BEAM, f"a width from 1 to {WIDEST_BEAM}")

    def reference(self, x: Array, lengths: Array) -> Any:
        sequences, blank = self._frames(x, lengths)
        return _joined([reference.beam_search(frames, blank, self.width) for frames in sequences])

    def lower(self, op: Op, x: Value, lengths: Value) -> Any:
        lengths, blank = self._checked(op, x, lengths)
        return decoding.beam_search(op, after(op, lengths, x), lengths, blank, self.width)
