"""The CRF on every backend, against enumeration and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, numbers
from support.enumeration import log_total, marginals, tag_scores
from support.node_sessions import on_backends, results_of

import onnxseq
from onnxseq import Ragged
from onnxseq.ops.crf import (
    CRFLikelihood,
    CRFLikelihoodGrad,
    CRFMarginals,
    CRFMarginalsGrad,
    CRFViterbi,
)

SERVING = ("portable", "native")
seeds = st.integers(0, 999).map(np.random.default_rng)
tiny = st.lists(st.integers(0, 4), max_size=4)


def inputs_of(rng, lengths, tags=3, scale=1, forbids=False):
    """Tag 0 is never forbidden, so there is a path."""
    shapes = (sum(lengths), tags), (tags, tags), tags, tags
    x, *weights = (scale * numbers(rng, shape) for shape in shapes)
    for weight in weights * forbids:
        weight.flat[1:] = np.where(rng.random(weight.size - 1) < 0.4, -np.inf, weight.flat[1:])
    return [x, np.array(lengths, np.int64), *weights]


@given(tiny, st.integers(1, 3), st.sampled_from([1, 512]), st.booleans(), seeds)
def test_against_every_path(lengths, count, scale, forbids, rng):
    inputs = x, lengths, *weights = inputs_of(rng, lengths, count, scale, forbids)
    tags = rng.integers(0, count, len(x))
    likelihoods, shares, best = [], [x[:0]], []
    for steps, own in zip(Ragged(x, lengths), Ragged(tags, lengths), strict=True):
        scores = tag_scores(steps, *weights) if len(steps) else {(): 0}
        likelihoods.append(scores[tuple(own)] - log_total(scores))
        shares.append(marginals(scores, steps.shape))
        best += max(scores, key=scores.get)
    for operator, more, expected in (
        (CRFLikelihood(), [tags], np.array(likelihoods)),
        (CRFMarginals(), [], np.concatenate(shares)),
        (CRFViterbi(), [], np.array(best, np.int64)),
    ):
        for (got,) in results_of(operator, *inputs, *more):
            assert_close(got, expected)


@given(tiny, st.sampled_from([1, 512]), st.booleans(), seeds)
def test_gradients_against_finite_differences(lengths, scale, forbids, rng):
    inputs = inputs_of(rng, lengths, 3, scale, forbids)
    tags = rng.integers(0, 3, sum(lengths)) * (not forbids)
    directions = {i: rng.standard_normal(inputs[i].shape) for i in (0, 2, 3, 4)}
    for forward, backward, more in (
        (CRFLikelihood(), CRFLikelihoodGrad(), [tags]),
        (CRFMarginals(), CRFMarginalsGrad(), []),
    ):
        ahead, behind = (
            forward.compute(
                *(a + h * directions.get(i) if i != 1 else a for i, a in enumerate(inputs)), *more
            )[0]
            for h in (1e-5, -1e-5)
        )
        dy = numbers(rng, ahead.shape)
        slope = np.vdot(dy, ahead - behind) / 2e-5
        for got in results_of(backward, *inputs, dy, *more):
            claimed = sum(map(np.vdot, got, directions.values()))
            assert claimed == pytest.approx(slope, rel=1e-5, abs=1e-5)


def test_stable_at_10_000_steps(rng):
    """Without transitions, each step is a softmax of its own."""
    x, lengths, *weights = inputs_of(rng, [10_000, 2], scale=30)
    inputs, tags = (x, lengths, *map(np.zeros_like, weights)), x.argmax(1)
    logs = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    likelihoods = np.add.reduceat(logs.max(1), [0, 10_000])
    for operator, more, expected in (
        (CRFLikelihood(), [tags], likelihoods),
        (CRFLikelihoodGrad(), [np.ones(2, "f"), tags], np.eye(3)[tags] - np.exp(logs)),
        (CRFViterbi(), [], tags),
    ):
        for got, *_ in results_of(operator, *inputs, *more, backends=SERVING):
            assert_close(got, expected)


def test_a_path_that_falls_far_behind_can_still_win():
    x = np.float32([[0, -5]] * 500 + [[-5, 0]] * 501)
    inputs = x, [1001], np.float32([[0, -np.inf], [-np.inf, 0]]), *np.zeros((2, 2), np.float32)
    for (got,) in results_of(CRFMarginals(), *inputs, backends=SERVING):
        assert_close(got, np.tile(1 / (1 + np.exp([5, -5])), (1001, 1)))


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
def test_a_sequence_without_a_path_spoils_no_other(wild, rng):
    x, *rest = inputs_of(rng, [2, 3, 2, 9])
    spoiled = x.copy()
    spoiled[3, : 3 if wild < 0 else 1] = wild
    for operator, more, rows, fill in (
        (CRFLikelihood(), [np.ones(16, np.int64)], 1, np.nan),
        (CRFMarginals(), [], slice(2, 5), np.nan),
        (CRFViterbi(), [], slice(2, 5), -1),
    ):
        (expected,) = operator.evaluate(x, *rest, *more)
        expected[rows] = fill
        for got in results_of(operator, spoiled, *rest, *more):
            assert_close(got, [expected])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({1: [2, 2]}, "lengths that add up"),
        ({0: np.ones((5, 4), np.float32)}, "transitions of shape"),
        ({4: np.ones(1, np.float32)}, "transitions of shape"),
        ({5: np.ones(1, np.float32)}, "dy shaped like the result"),
        ({6: [0] * 4}, "one tag for each step"),
        ({6: [0, 0, 3, 0, 0]}, "tags from 0 to the last"),
        ({6: [0, 0, -1, 0, 0]}, "tags from 0 to the last"),
    ],
)
def test_wrong_input_is_named(changes, expected, rng):
    inputs = dict(enumerate([*inputs_of(rng, [2, 3]), np.ones(2, np.float32), [0] * 5])) | changes
    for run in on_backends(CRFLikelihoodGrad(), *inputs.values()):
        with pytest.raises(onnxseq.Error, match=f"CRFLikelihoodGrad: expected {expected}"):
            run()
