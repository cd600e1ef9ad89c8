"""The CRF's operators, and what they ask of their inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx_ir import Value

from onnxseq.graph.building import Op, rank, size, vector
from onnxseq.graph.definition import operator
from onnxseq.graph.emit import emit
from onnxseq.ops.crf import body, reference
from onnxseq.ops.crf.reference import Weights
from onnxseq.ops.scored import Scored, after

Array = np.ndarray
DOMAIN = "onnxseq.crf"
_WEIGHTS = "transitions of shape [tags, tags], and start and end of shape [tags], for x's tags"
_ONE_TAG_EACH = "one tag for each step"
_KNOWN_TAGS = "tags from 0 to the last"
_DY = "dy shaped like the result"


class _CRF(Scored):
    def _parts(self, x: Array, lengths: Array, weights: Weights) -> list[tuple[int, slice]]:
        """The index and the steps of each sequence that has any."""
        self.sequences(x, lengths)
        count = x.shape[1]
        shapes = [weight.shape for weight in weights]
        self.expect(count > 0 and shapes == [(count, count), (count,), (count,)], _WEIGHTS)
        ends = np.cumsum(lengths)
        return [(i, slice(ends[i] - n, ends[i])) for i, n in enumerate(lengths) if n]

    def _check_tags(self, x: Array, tags: Array | None) -> None:
        if tags is not None:
            self.expect(tags.shape == x.shape[:1], _ONE_TAG_EACH)
            self.expect(((tags >= 0) & (tags < x.shape[1])).all(), _KNOWN_TAGS)

    def _inputs(self, op: Op, *values: Value) -> body.Inputs:
        given = body.Inputs(**dict(zip(self.inputs, values, strict=False)))
        x, weights, tags, dy = given.x, given.weights, given.tags, given.dy
        lengths, count = self.checked_lengths(op, x, given.lengths), size(op, x, 1)
        self.expect([*map(rank, weights)] == [2, 1, 1], _WEIGHTS)
        shapes = vector(op, *(op.Shape(weight) for weight in weights))
        wrong = op.Or(op.Not(op.Equal(shapes, count)), op.Equal(count, 0))
        lengths = self.unless(op, lengths, wrong, _WEIGHTS)
        if tags is not None:
            lengths = self.unless_shaped(op, lengths, tags, size(op, x), _ONE_TAG_EACH)
            unknown = op.Or(op.Less(tags, 0), op.GreaterOrEqual(tags, count))
            lengths = self.unless(op, lengths, unknown, _KNOWN_TAGS)
        if dy is not None:
            result = lengths if "tags" in self.inputs else x
            lengths = self.unless_shaped(op, lengths, dy, op.Shape(result), _DY)
        checked: list[Any] = [value and after(op, lengths, value) for value in given]
        return body.Inputs(*checked)


def _totals(x: Array, parts: Iterator[tuple[slice, tuple[Array, Array]]]) -> tuple[Array, ...]:
    """The gradients of x and the weights, from each sequence's of its scores and transitions."""
    dx, moves = np.zeros(x.shape), np.zeros((x.shape[1], x.shape[1]))
    start, end = np.zeros((2, x.shape[1]))
    for steps, (own, own_moves) in parts:
        dx[steps], moves, start, end = own, moves + own_moves, start + own[0], end + own[-1]
    return tuple(result.astype(x.dtype) for result in (dx, moves, start, end))


def _with_lengths(gradients: tuple[Value, ...]) -> tuple[Value | None, ...]:
    return gradients[0], None, *gradients[1:]


@operator(DOMAIN, pools=True)
class CRFLikelihood(_CRF):
    """The log likelihood of each sequence's `tags`, which are `int64[total steps]`.

    `x` is `[total steps, tags]`. A path's score is the sum of its entries of `x`, of
    `transitions[from, to]`, and of `start` and `end` for its first and last tag. A score of -inf
    forbids what it stands for. Without `tags`, the path's score is left out, which gives minus the
    log of the partition function. An empty sequence gives 0, and one with no path NaN.
    """

    def reference(
        self,
        x: Array,
        lengths: Array,
        transitions: Array,
        start: Array,
        end: Array,
        tags: Array | None = None,
    ) -> Array:
        parts = self._parts(x, lengths, weights := Weights(transitions, start, end))
        self._check_tags(x, tags)
        y = np.zeros(len(lengths), x.dtype)
        for i, steps in parts:
            chain = reference.Chain(x[steps], weights)
            y[i] = (0 if tags is None else chain.score(tags[steps])) - chain.log_partition
        return y

    def lower(self, op: Op, *values: Value) -> Value:
        return body.Chain(op, self._inputs(op, *values)).likelihood()

    def vjp(self, op: Op, dy: Value, *values: Value) -> tuple:
        return _with_lengths(emit(op, CRFLikelihoodGrad(), *values[:5], dy, *values[5:]))


@operator(DOMAIN)
class CRFLikelihoodGrad(_CRF):
    """The gradients of `x`, `transitions`, `start` and `end`, given that of the likelihoods."""

    def reference(
        self,
        x: Array,
        lengths: Array,
        transitions: Array,
        start: Array,
        end: Array,
        dy: Array,
        tags: Array | None = None,
    ) -> Any:
        parts = self._parts(x, lengths, weights := Weights(transitions, start, end))
        self._check_tags(x, tags)
        self.expect(dy.shape == lengths.shape, _DY)

        def gradients(i: int, steps: slice) -> tuple[Array, Array]:
            own = None if tags is None else tags[steps]
            return reference.Chain(x[steps], weights).likelihood_gradients(float(dy[i]), own)

        return _totals(x, ((steps, gradients(i, steps)) for i, steps in parts))

    def lower(self, op: Op, *values: Value) -> Any:
        return body.Chain(op, self._inputs(op, *values)).likelihood_gradients()


@operator(DOMAIN)
class CRFMarginals(_CRF):
    """The probability of each tag at each step, `[total steps, tags]`. See CRFLikelihood."""

    def reference(
        self, x: Array, lengths: Array, transitions: Array, start: Array, end: Array
    ) -> Array:
        y, weights = np.empty_like(x), Weights(transitions, start, end)
        for _, steps in self._parts(x, lengths, weights):
            y[steps] = reference.Chain(x[steps], weights).marginals
        return y

    def lower(self, op: Op, *values: Value) -> Value:
        return body.Chain(op, self._inputs(op, *values)).marginals()

    def vjp(self, op: Op, dy: Value, *values: Value) -> tuple:
        return _with_lengths(emit(op, CRFMarginalsGrad(), *values, dy))


@operator(DOMAIN)
class CRFMarginalsGrad(_CRF):
    """The gradients of `x`, `transitions`, `start` and `end`, given that of the marginals."""

    def reference(
        self, x: Array, lengths: Array, transitions: Array, start: Array, end: Array, dy: Array
    ) -> Any:
        parts = self._parts(x, lengths, weights := Weights(transitions, start, end))
        self.expect(dy.shape == x.shape, _DY)
        chains = ((steps, reference.Chain(x[steps], weights)) for _, steps in parts)
        return _totals(x, ((steps, chain.marginal_gradients(dy[steps])) for steps, chain in chains))

    def lower(self, op: Op, *values: Value) -> Any:
        return body.Chain(op, self._inputs(op, *values)).marginal_gradients()


@operator(DOMAIN)
class CRFViterbi(_CRF):
    """The tags of each sequence's best path, `int64[total steps]`. See CRFLikelihood.

    Ties go to the lower tag, from the last step back. A sequence with no path, or with a NaN or
    +inf, gets -1 throughout. Scores are added in float32. `centred` keeps the best at 0, so that a
    long sequence loses no precision. Without it, they are rounded as pytorch-crf rounds them.
    """

    centred: bool = True

    def reference(
        self, x: Array, lengths: Array, transitions: Array, start: Array, end: Array
    ) -> Array:
        parts = self._parts(x, lengths, weights := Weights(transitions, start, end))
        tags = np.empty(len(x), np.int64)
        for _, steps in parts:
            tags[steps] = reference.viterbi(x[steps], weights, self.centred)
        return tags

    def lower(self, op: Op, *values: Value) -> Value:
        return body.viterbi(op, self._inputs(op, *values), self.centred)
