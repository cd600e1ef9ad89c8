"""CTC and the CRF by their definitions: every path of a tiny sequence, one by one."""

from collections import defaultdict
from itertools import groupby, product

import numpy as np


def collapsed(path, blank):
    return tuple(label for label, _ in groupby(path) if label != blank)


def paths_of(x):
    """Each path through `[steps, classes]`, with the sum of its scores."""
    for path in product(range(x.shape[1]), repeat=len(x)):
        yield path, sum(float(x[t, c]) for t, c in enumerate(path))


def alignments(x, blank):
    """For each sequence of labels, the score of each path that spells it."""
    found = defaultdict(dict)
    for path, score in paths_of(x):
        found[collapsed(path, blank)][path] = score
    return found


def tag_scores(x, transitions, start, end):
    return {
        path: score
        + start[path[0]]
        + transitions[path[:-1], path[1:]].sum(dtype=float)
        + end[path[-1]]
        for path, score in ((path, np.float64(score)) for path, score in paths_of(x))
    }


def log_total(scores):
    return np.logaddexp.reduce([-np.inf, *scores.values()])


def marginals(scores, shape):
    """The probability of each class at each step, among these paths."""
    found, total = np.zeros(shape), log_total(scores)
    for path, score in scores.items():
        found[np.arange(len(path)), list(path)] += np.exp(score - total)
    return found
