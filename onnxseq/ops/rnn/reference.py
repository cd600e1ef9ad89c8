"""The recurrences in numpy: one sequence and one step at a time, in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxseq.ops.rnn.common import Directed, GradientInputs, Inputs, Recurrent
from onnxseq.ops.sequences import split

Array = np.ndarray


class Weights(NamedTuple):
    """One direction's. The input's share of the gates, `W @ x + Wb`, is computed beforehand."""

    R: Array
    Rb: Array
    P: Array | None
    rounded: Callable[[Array], Array]  # what W or R sees of a step: all of it, unless in int8


Result = tuple[Array, Array, list[Array]]  # h, c, and what the gradient needs
Transition = Callable[[Weights, Array, Array, Array], Result]


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def lstm_transition(w: Weights, from_input: Array, h: Array, c: Array) -> Result:
    i, o, f, g = (from_input + w.R @ w.rounded(h) + w.Rb).reshape(4, -1)
    i, o, f, g = sigmoid(i), sigmoid(o), sigmoid(f), np.tanh(g)
    new_c = f * c + i * g
    h = o * np.tanh(new_c)
    return h if w.P is None else w.P @ h, new_c, [i, o, f, g, c]


def gru_transition(reset_after: bool) -> Transition:
    def transition(w: Weights, from_input: Array, h: Array, c: Array) -> Result:
        xz, xr, xn = from_input.reshape(3, -1)
        (Rz, Rr, Rn), (bz, br, bn) = w.R.reshape(3, len(h), -1), w.Rb.reshape(3, -1)
        z, r = sigmoid(xz + Rz @ w.rounded(h) + bz), sigmoid(xr + Rr @ w.rounded(h) + br)
        q = Rn @ w.rounded(h if reset_after else r * h) + bn
        n = np.tanh(xn + (r * q if reset_after else q))
        return (1 - z) * n + z * h, c, [z, r, n, q]

    return transition


def rnn_transition(relu: bool) -> Transition:
    def transition(w: Weights, from_input: Array, h: Array, c: Array) -> Result:
        total = from_input + w.R @ w.rounded(h) + w.Rb
        h = np.maximum(total, 0) if relu else np.tanh(total)
        return h, c, [h]

    return transition


def run(
    layer: Recurrent,
    transition: Transition,
    inputs: Inputs[Array],
    rounded: Callable[[Array], Array] = np.asarray,
) -> tuple[Array, ...]:
    sizes, count = layer.sizes(inputs), len(layer.reversals)
    x, lengths, W, R, B, initial_h, initial_c, P = inputs
    y = np.zeros((len(x), count, sizes.output))
    saved = np.zeros((count, len(x) * layer.save, layer.saved_blocks * sizes.hidden))
    previous = np.zeros((count, len(x), sizes.output))
    final_h = or_zeros(initial_h, count, len(lengths), sizes.output)
    final_c = or_zeros(initial_c, count, len(lengths), sizes.hidden)
    for d, reverse in enumerate(layer.reversals):
        Wb, Rb = or_zeros(B, count, 2 * W.shape[1])[d].reshape(2, -1)
        weights = Weights(R[d].astype(np.float64), Rb, None if P is None else P[d], rounded)
        from_input = rounded(x) @ W[d].T.astype(np.float64) + Wb
        for i, steps in enumerate(split(layer, np.arange(len(x)), lengths)):
            h, c = final_h[d, i], final_c[d, i]
            for t in steps[::-1] if reverse else steps:
                previous[d, t] = h
                h, c, parts = transition(weights, from_input[t], h, c)
                y[t, d] = h
                if layer.save:
                    saved[d, t] = np.concatenate(parts)
            final_h[d, i], final_c[d, i] = h, c
    results: list[Array] = [y.reshape(len(x), count * sizes.output)]
    if layer.final_state:
        results += [final_h, final_c] if layer.cell == "LSTM" else [final_h]
    if layer.save:
        results += [saved, previous]
    return tuple(result.astype(x.dtype) for result in results)


def run_backward(layer: Directed, inputs: GradientInputs[Array]) -> tuple[Array, ...]:
    saved, previous, lengths, R, dy, d_final_h, d_final_c, P = inputs
    (count, rows, output), total = R.shape, len(dy)
    dy = dy.reshape(total, count, output)
    dgates, dh_total = np.zeros((count, total, rows)), np.zeros((count, total, output))
    d_initial_h = or_zeros(d_final_h, count, len(lengths), output)
    d_initial_c = or_zeros(d_final_c, count, len(lengths), rows // layer.gates)
    for d, reverse in enumerate(layer.reversals):
        R64 = R[d].astype(np.float64)
        for index, steps in enumerate(split(layer, np.arange(total), lengths)):
            dh, dc = d_initial_h[d, index], d_initial_c[d, index]
            for t in steps if reverse else steps[::-1]:
                dh = dh_total[d, t] = dh + dy[t, d]
                blocks = saved[d, t].astype(np.float64).reshape(layer.saved_blocks, -1)
                if layer.cell == "LSTM":
                    dgates[d, t], dc = _lstm_backward(blocks, dh if P is None else dh @ P[d], dc)
                    dh = dgates[d, t] @ R64
                elif layer.cell == "GRU":
                    dgates[d, t], dh = _gru_backward(
                        layer.reset_after, blocks, previous[d, t], R64, dh
                    )
                else:
                    dgates[d, t] = dh * (blocks[0] > 0 if layer.relu else 1 - blocks[0] ** 2)
                    dh = dgates[d, t] @ R64
            d_initial_h[d, index], d_initial_c[d, index] = dh, dc
    results = [
        dgates,
        d_initial_h,
        *[d_initial_c] * (layer.cell == "LSTM"),
        *[dh_total] * (P is not None),
    ]
    return tuple(result.astype(dy.dtype) for result in results)


def _lstm_backward(blocks: Array, dh: Array, dc: Array) -> tuple[Array, Array]:
    i, o, f, g, old_c = blocks
    squashed = np.tanh(f * old_c + i * g)
    dc = dc + dh * o * (1 - squashed**2)
    parts = dc * g * i * (1 - i), dh * squashed * o * (1 - o), dc * old_c * f * (1 - f)
    return np.concatenate([*parts, dc * i * (1 - g**2)]), dc * f


def _gru_backward(
    reset_after: bool, blocks: Array, h: Array, R: Array, dh: Array
) -> tuple[Array, Array]:
    (z, r, n, q), (Rz, Rr, Rn) = blocks, np.split(R, 3)
    dz, dn = dh * (h - n) * z * (1 - z), dh * (1 - z) * (1 - n**2)
    dr = (dn * q if reset_after else dn @ Rn * h) * r * (1 - r)
    through_n = (dn * r) @ Rn if reset_after else dn @ Rn * r
    return np.concatenate([dz, dr, dn]), dh * z + dz @ Rz + dr @ Rr + through_n


def or_zeros(array: Array | None, *shape: int) -> Array:
    return np.zeros(shape) if array is None else array.astype(np.float64)
