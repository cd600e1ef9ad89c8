"""The recurrences in numpy: one sequence and one step at a time, in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxseq.ops.rnn.common import Inputs, Recurrent
from onnxseq.ops.sequences import split

Array = np.ndarray


class Weights(NamedTuple):
    """One direction's. The input's share of the gates, `W @ x + Wb`, is computed beforehand."""

    R: Array
    Rb: Array
    P: Array | None


Step = Callable[[Weights, Array, Array, Array], tuple[Array, Array]]


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def lstm_step(w: Weights, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
    i, o, f, g = (from_input + w.R @ h + w.Rb).reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return h if w.P is None else w.P @ h, c


def gru_step(reset_after: bool) -> Step:
    def step(w: Weights, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
        xz, xr, xn = from_input.reshape(3, -1)
        (Rz, Rr, Rn), (bz, br, bn) = w.R.reshape(3, len(h), -1), w.Rb.reshape(3, -1)
        z, r = sigmoid(xz + Rz @ h + bz), sigmoid(xr + Rr @ h + br)
        n = np.tanh(xn + (r * (Rn @ h + bn) if reset_after else Rn @ (r * h) + bn))
        return (1 - z) * n + z * h, c

    return step


def rnn_step(relu: bool) -> Step:
    def step(w: Weights, from_input: Array, h: Array, c: Array) -> tuple[Array, Array]:
        total = from_input + w.R @ h + w.Rb
        return np.maximum(total, 0) if relu else np.tanh(total), c

    return step


def run(layer: Recurrent, step: Step, inputs: Inputs[Array]) -> tuple[Array, ...]:
    sizes, count = layer.sizes(inputs), len(layer.reversals)
    x, lengths, W, R, B, initial_h, initial_c, P = inputs
    y = np.zeros((len(x), count, sizes.output))
    final_h = or_zeros(initial_h, count, len(lengths), sizes.output)
    final_c = or_zeros(initial_c, count, len(lengths), sizes.hidden)
    for d, reverse in enumerate(layer.reversals):
        Wb, Rb = or_zeros(B, count, 2 * W.shape[1])[d].reshape(2, -1)
        weights = Weights(R[d].astype(np.float64), Rb, None if P is None else P[d])
        from_input = x @ W[d].T.astype(np.float64) + Wb
        for i, steps in enumerate(split(layer, np.arange(len(x)), lengths)):
            h, c = final_h[d, i], final_c[d, i]
            for t in steps[::-1] if reverse else steps:
                h, c = step(weights, from_input[t], h, c)
                y[t, d] = h
            final_h[d, i], final_c[d, i] = h, c
    results = [y.reshape(len(x), count * sizes.output)]
    if layer.final_state:
        results += [final_h, final_c] if layer.cell == "LSTM" else [final_h]
    return tuple(result.astype(x.dtype) for result in results)


def or_zeros(array: Array | None, *shape: int) -> Array:
    return np.zeros(shape) if array is None else array.astype(np.float64)
