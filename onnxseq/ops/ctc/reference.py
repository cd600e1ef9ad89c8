"""CTC in numpy, one sequence at a time, in float64."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxseq.ops.scored import NOTHING, is_usable

Array = np.ndarray
Tokens = tuple[tuple[int, int], ...]  # each with its frame


class Lattice:
    """The states are the target's labels, with a blank before, between and after them."""

    def __init__(self, x: Array, target: Array, blank: int) -> None:
        self.x, self.target, self.blank = x, target, blank
        self.classes = np.full(2 * len(target) + 1, blank)
        self.classes[1::2] = target
        self.may_skip = np.zeros(len(self.classes), bool)
        self.may_skip[3::2] = target[1:] != target[:-1]
        self.scores = x[:, self.classes].astype(np.float64)

    def ways_in(self, before: Array) -> Array:
        """For each state, the scores of staying, of moving on by one, and of skipping a blank."""
        padded = np.concatenate([[-np.inf, -np.inf], before])
        return np.stack([before, padded[1:-1], np.where(self.may_skip, padded[:-2], -np.inf)])

    def forward(self, join: np.ufunc) -> Array:
        """Row `t` has each state's score after `t` frames."""
        table = np.full((len(self.x) + 1, len(self.classes)), -np.inf)
        table[0, 0] = 0
        for t, scores in enumerate(self.scores):
            table[t + 1] = join.reduce(self.ways_in(table[t])) + scores
        return table

    def loss(self) -> float:
        if not is_usable(self.scores):
            return np.nan
        return -np.logaddexp.reduce(self.forward(np.logaddexp)[-1, -2:])

    def gradient(self, zero_infinity: bool) -> Array:
        if not np.isfinite(loss := self.loss()):
            return np.full(self.x.shape, 0.0 if zero_infinity and loss == np.inf else np.nan)
        alpha = self.forward(np.logaddexp)[1:]
        beta = Lattice(self.x[::-1], self.target[::-1], self.blank).forward(np.logaddexp)
        # Both include the frame's own score.
        shares = np.exp(alpha + beta[:0:-1, ::-1] - self.scores + loss)
        dx = np.zeros(self.x.shape)
        np.subtract.at(dx.T, self.classes, np.where(alpha == -np.inf, 0, shares).T)
        return dx

    def align(self) -> list[int]:
        table, last = self.forward(np.maximum), len(self.classes) - 1
        if not is_usable(self.scores) or table[-1, -2:].max() == -np.inf:
            return [NOTHING] * len(self.x)
        state, labels = last, []
        for row in table[:0:-1]:
            state -= int(self.ways_in(row)[:, state].argmax())
            labels.append(self.classes[state])
        return labels[::-1]


def greedy(x: Array, blank: int) -> Tokens:
    best = np.where(np.isnan(x), np.inf, x).argmax(axis=1)
    return tuple((c, t) for t, c in enumerate(best) if c != blank and (t == 0 or c != best[t - 1]))


class _Hypothesis(NamedTuple):
    blank: float  # the log probability of its paths that end in a blank
    label: float  # and of those that end in its last token
    frames: tuple[int, ...]

    @property
    def total(self) -> float:
        return np.logaddexp(self.blank, self.label)


def beam_search(x: Array, blank: int, width: int) -> Tokens:
    beam: dict[tuple[int, ...], _Hypothesis] = {(): _Hypothesis(0.0, -np.inf, ())}
    for t, frame in enumerate(x.astype(np.float64)):
        found = {
            prefix: old._replace(
                blank=old.total + frame[blank],
                label=old.label + frame[prefix[-1]] if prefix else -np.inf,
            )
            for prefix, old in beam.items()
        }
        for prefix, old in beam.items():
            total = old.total
            for c in (c for c in range(len(frame)) if c != blank):
                score = (old.blank if prefix[-1:] == (c,) else total) + frame[c]
                longer, new = (*prefix, c), _Hypothesis(-np.inf, score, (*old.frames, t))
                if kept := found.get(longer):
                    frames = new.frames if score > kept.total else kept.frames
                    new = _Hypothesis(kept.blank, np.logaddexp(kept.label, score), frames)
                found[longer] = new
        best = sorted(found.items(), key=lambda item: -item[1].total)[:width]
        beam = {prefix: new for prefix, new in best if new.total > -np.inf}
    if not beam or not is_usable(x):
        return ()
    prefix, winner = next(iter(beam.items()))
    return tuple(zip(prefix, winner.frames, strict=True))
