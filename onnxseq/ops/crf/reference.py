"""The CRF in numpy, one sequence of at least one step at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxseq.ops.scored import NOTHING, is_usable

Array = np.ndarray
log_sum = np.logaddexp.reduce


class Weights(NamedTuple):
    transitions: Array
    start: Array
    end: Array


class Chain:
    """The forward and backward algorithms, in float64."""

    def __init__(self, scores: Array, weights: Weights) -> None:
        x, self.transitions, self.start, self.end = (
            np.where(array == np.inf, np.nan, array.astype(np.float64))
            for array in (scores, *weights)
        )
        alpha, beta = np.empty_like(x), np.empty_like(x)
        alpha[0], beta[-1] = self.start + x[0], self.end
        for t in range(1, len(x)):
            alpha[t] = log_sum(alpha[t - 1, :, None] + self.transitions, axis=0) + x[t]
            beta[-t - 1] = log_sum(self.transitions + x[-t] + beta[-t], axis=1)
        self.x, self.alpha, self.beta = x, alpha, beta
        self.log_partition = log_sum(alpha[-1] + self.end)
        self.marginals = np.exp(alpha + beta - self.log_partition)

    def score(self, tags: Array) -> float:
        emitted = self.x[np.arange(len(tags)), tags].sum()
        moves = self.transitions[tags[:-1], tags[1:]].sum()
        return self.start[tags[0]] + emitted + moves + self.end[tags[-1]]

    def pairs(self, t: int) -> Array:
        """The probability of each tag at step `t - 1` together with each at step `t`."""
        scores = self.alpha[t - 1, :, None] + self.transitions + self.x[t] + self.beta[t]
        return np.exp(scores - self.log_partition)

    def likelihood_gradients(self, dy: float, tags: Array | None) -> tuple[Array, Array]:
        """Of the scores and the transitions: what the tags use, less what is expected."""
        dx, moves = -self.marginals, np.zeros_like(self.transitions)
        for t in range(1, len(dx)):
            moves -= self.pairs(t)
        if tags is not None:
            dx[np.arange(len(tags)), tags] += 1
            np.add.at(moves, (tags[:-1], tags[1:]), 1)
        return dy * dx, dy * moves

    def marginal_gradients(self, dy: Array) -> tuple[Array, Array]:
        """The same two: each use's covariance with the sum of `dy` along the path."""

        def mean(values: Array, weights: Array) -> Array:
            return values @ weights / np.maximum(weights.sum(axis=0), np.finfo(float).tiny)

        # That sum's expected parts, up to a step and after it, given the step's tag.
        so_far, to_come = dy.astype(np.float64), np.zeros(dy.shape)
        for t in range(1, len(dy)):
            so_far[t] += mean(so_far[t - 1], self.pairs(t))
            to_come[-t - 1] = mean(dy[-t] + to_come[-t], self.pairs(len(dy) - t).T)
        expected, moves = so_far[-1] @ self.marginals[-1], np.zeros_like(self.transitions)
        for t in range(1, len(dy)):
            moves += self.pairs(t) * (so_far[t - 1, :, None] + dy[t] + to_come[t] - expected)
        return self.marginals * (so_far + to_come - expected), moves


def viterbi(x: Array, weights: Weights, centred: bool) -> list[int]:
    scores, history = weights.start + x[0], []
    for step in x[1:]:
        if not np.isfinite(scores.max()):
            return [NOTHING] * len(x)
        options = (scores - centred * scores.max())[:, None] + weights.transitions + step
        scores = options.max(axis=0)
        history.append(options.argmax(axis=0))
    scores = scores + weights.end
    if not (np.isfinite(scores.max()) and is_usable(x, *weights)):
        return [NOTHING] * len(x)
    tags = [scores.argmax()]
    for pointers in reversed(history):
        tags.append(pointers[tags[-1]])
    return tags[::-1]
