"""The CRF in standard operators."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from onnxseq.graph import checks
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    count_to,
    dims,
    reshape_like,
    shaped,
    size,
    vector,
    zeros_like,
)
from onnxseq.ops.scored import NOTHING
from onnxseq.ops.trellis import (
    DOUBLE,
    Trellis,
    column,
    double,
    is_possible,
    picked,
    widened,
    with_infinities,
)


class Inputs(NamedTuple):
    x: Value
    lengths: Value
    transitions: Value
    start: Value
    end: Value
    tags: Value | None = None
    dy: Value | None = None

    @property
    def weights(self) -> tuple[Value, Value, Value]:
        return self.transitions, self.start, self.end


class Chain:
    """The forward algorithm, in float64. Pairs of tags are laid out as `[rows, to, from]`."""

    def __init__(self, op: Op, inputs: Inputs) -> None:
        self.op, self.inputs, self.count = op, inputs, size(op, inputs.start)
        self.trellis = trellis = Trellis(op, inputs.lengths)
        x, transitions, start, end = (widened(op, v) for v in (inputs.x, *inputs.weights))
        self.into = op.Transpose(transitions, perm=[1, 0])
        x = op.Add(x, op.Where(column(op, trellis.has_previous), 0.0, start))
        self.scores = op.Add(x, op.Where(column(op, trellis.has_next), 0.0, end))

        def one_round(op: Op, before: Value, follows: Value, scores: Value) -> list[Value]:
            reached = op.ReduceLogSumExp(self._options(op, before), [2], keepdims=0)
            alpha = op.Add(op.Where(follows, reached, 0.0), scores)
            return [alpha, alpha, before]

        grids = [trellis.follows, trellis.spread(self.scores)]
        _, alphas, self.befores = trellis.scan(one_round, [trellis.state(self.count)], grids)
        self.finals = trellis.at_last_steps(alphas)
        # onnxruntime cannot reduce an empty batch in this way, so it gets a spare row.
        totals = op.ReduceLogSumExp(op.Pad(self.finals, [0, 0, 1, 0]), [1], keepdims=0)
        self.log_partition = op.Slice(totals, [0], [-1])

    def likelihood(self) -> Value:
        op, trellis, tags = self.op, self.trellis, self.inputs.tags
        result = op.Neg(with_infinities(op, self.log_partition))
        if tags is not None:
            moves = op.Gather(op.Reshape(self.into, [-1]), self._moves(tags))
            terms = op.Add(
                picked(op, self.scores, tags), op.Where(trellis.has_previous, moves, 0.0)
            )
            result = op.Add(result, with_infinities(op, trellis.sums(terms)))
        result = op.Where(op.Greater(trellis.lengths, 0), result, 0.0)
        return shaped(op.Cast(result, to=FLOAT), dims(trellis.lengths))

    def marginals(self) -> Value:
        return self._narrowed(self._expectations(self._last_marginals())[0], self.inputs.x)

    def likelihood_gradients(self) -> tuple[Value, ...]:
        op, trellis, tags = self.op, self.trellis, self.inputs.tags
        dy = op.Cast(self.inputs.dy, to=DOUBLE)
        dx, moves = self._expectations(op.Mul(self._last_marginals(), column(op, op.Neg(dy))))
        if tags is not None:
            dy = trellis.by_step(dy)
            is_tag = op.Equal(column(op, tags), count_to(op, self.count))
            dx = op.Add(dx, op.Where(is_tag, column(op, dy), 0.0))
            used = op.Where(trellis.has_previous, dy, 0.0)
            flat = op.Reshape(moves, [-1])
            flat = op.ScatterElements(flat, self._moves(tags), used, reduction="add")
            moves = reshape_like(op, flat, moves)
        return self._gradients(dx, moves)

    def marginal_gradients(self) -> tuple[Value, ...]:
        """Each use's covariance with the sum of `dy` along the path."""
        op, trellis = self.op, self.trellis
        state = trellis.state(self.count)

        def forwards(op: Op, earlier: Value, follows: Value, before: Value, dy: Value) -> list:
            """That sum's expected part up to a step, given the step's tag."""
            weighted = op.Mul(self._sources(op, before), op.Unsqueeze(earlier, [1]))
            inherited = op.Where(follows, op.ReduceSum(weighted, [2], keepdims=0), 0.0)
            so_far = op.Add(inherited, dy)
            return [so_far, so_far, earlier, inherited]

        grids = [trellis.follows, self.befores, trellis.spread(op.Cast(self.inputs.dy, to=DOUBLE))]
        _, so_far, *parts = trellis.scan(forwards, [state], grids)
        marginals, so_far = self._last_marginals(), trellis.at_last_steps(so_far)
        deviations = op.Sub(so_far, op.ReduceSum(op.Mul(marginals, so_far), [1]))

        def backwards(op: Op, later: Value, d_later: Value, moves: Value, *given: Value) -> list:
            follows, goes_on, before, last, d_last, earlier, inherited = given
            marginal, dx = op.Where(goes_on, later, last), op.Where(goes_on, d_later, d_last)
            sources = self._sources(op, before)
            pairs = op.Mul(sources, column(op, marginal))
            excess = op.Sub(op.Unsqueeze(earlier, [1]), column(op, inherited))
            d_pairs = op.Add(op.Mul(sources, column(op, dx)), op.Mul(pairs, excess))
            passed = [op.ReduceSum(each, [1], keepdims=0) for each in (pairs, d_pairs)]
            return [*passed, _added(op, moves, d_pairs, follows), dx]

        lasts = [self._at_every_step(v) for v in (marginals, op.Mul(marginals, deviations))]
        grids = [trellis.follows, trellis.goes_on, self.befores, *lasts, *parts]
        states = [state, state, zeros_like(op, self.into)]
        *_, moves, dx = trellis.scan(backwards, states, grids, backwards=True)
        return self._gradients(trellis.collect(dx), moves)

    def _options(self, op: Op, before: Value) -> Value:
        return op.Add(op.Unsqueeze(before, [1]), self.into)

    def _sources(self, op: Op, before: Value) -> Value:
        """The probability of each tag at the step before, given this step's."""
        return op.Softmax(self._options(op, before), axis=2)

    def _last_marginals(self) -> Value:
        op = self.op
        has_path = column(op, is_possible(op, self.log_partition))
        return op.Where(has_path, op.Softmax(self.finals, axis=1), double(op, np.nan))

    def _at_every_step(self, per_sequence: Value) -> Value:
        return self.trellis.spread(self.trellis.by_step(per_sequence))

    def _expectations(self, lasts: Value) -> tuple[Value, Value]:
        """From the last step's marginals, those of every step, and the sum of those of pairs."""
        trellis = self.trellis

        def one_round(op: Op, later: Value, moves: Value, *given: Value) -> list[Value]:
            follows, goes_on, before, last = given
            marginal = op.Where(goes_on, later, last)
            pairs = op.Mul(self._sources(op, before), column(op, marginal))
            return [
                op.ReduceSum(pairs, [1], keepdims=0),
                _added(op, moves, pairs, follows),
                marginal,
            ]

        states = [trellis.state(self.count), zeros_like(self.op, self.into)]
        grids = [trellis.follows, trellis.goes_on, self.befores, self._at_every_step(lasts)]
        _, moves, marginals = trellis.scan(one_round, states, grids, backwards=True)
        return trellis.collect(marginals), moves

    def _moves(self, tags: Value) -> Value:
        """For each step, the index among the pairs of the one that leads to it."""
        op = self.op
        previous = op.Slice(vector(op, 0, tags), [0], [-1])
        return shaped(op.Add(op.Mul(tags, self.count), previous), [None])

    def _gradients(self, dx: Value, moves: Value) -> tuple[Value, ...]:
        op, trellis, inputs = self.op, self.trellis, self.inputs
        at_edges = (
            op.ReduceSum(op.Where(column(op, is_inner), 0.0, dx), [0], keepdims=0)
            for is_inner in (trellis.has_previous, trellis.has_next)
        )
        results = (dx, op.Transpose(moves, perm=[1, 0]), *at_edges)
        return tuple(map(self._narrowed, results, (inputs.x, *inputs.weights)))

    def _narrowed(self, result: Value, like: Value) -> Value:
        return shaped(self.op.Cast(result, to=FLOAT), dims(like))


def _added(op: Op, moves: Value, pairs: Value, follows: Value) -> Value:
    return op.Add(moves, op.ReduceSum(op.Where(column(op, follows), pairs, 0.0), [0], keepdims=0))


def viterbi(op: Op, inputs: Inputs, centred: bool) -> Value:
    x, lengths, transitions, start, end, *_ = inputs
    trellis, into = Trellis(op, lengths), op.Transpose(transitions, perm=[1, 0])

    def one_round(op: Op, before: Value, follows: Value, step: Value) -> list[Value]:
        before = op.Sub(before, op.ReduceMax(before, [1])) if centred else before
        options = op.Add(op.Add(op.Unsqueeze(before, [1]), into), column(op, step))
        scores = op.Where(follows, op.ReduceMax(options, [2], keepdims=0), op.Add(start, step))
        return [scores, scores, op.ArgMax(options, axis=2, keepdims=0)]

    state, steps = trellis.state(size(op, start), FLOAT), trellis.spread(x)
    _, scores, pointers = trellis.scan(one_round, [state], [trellis.follows, steps])
    scores = op.Add(scores, op.Where(trellis.goes_on, 0.0, end))
    finals = trellis.at_last_steps(op.ArgMax(scores, axis=2, keepdims=0))
    tags = trellis.collect(op.Squeeze(trellis.backtrack(pointers, finals), [2]))

    def unusable(values: Value) -> Value:
        return op.Not(op.Less(values, np.inf))

    # The reductions are over the grid, which is never empty.
    faults = op.ReduceSum(
        op.Cast(op.Or(unusable(steps), unusable(scores)), to=INT64), [2], keepdims=0
    )
    is_sound = op.And(
        op.Equal(faults, 0), op.Greater(op.ReduceMax(scores, [2], keepdims=0), -np.inf)
    )
    weights = op.Concat(op.Reshape(transitions, [-1]), start, end, axis=0)
    is_sound = op.And(is_sound, op.Not(checks.any_of(op, unusable(weights))))
    has_path = trellis.by_step(trellis.holds_throughout(trellis.collect(is_sound)))
    return shaped(op.Where(has_path, tags, NOTHING), dims(x)[:1])
