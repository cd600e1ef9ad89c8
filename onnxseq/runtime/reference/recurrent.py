"""A numpy reference for the standard LSTM, GRU and RNN. onnx's own ignores `sequence_lens`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from onnxseq.errors import Error
from onnxseq.ops.rnn.reference import or_zeros, sigmoid

Array = np.ndarray
Activation = Callable[[Array], Array]

# name: (function of x, alpha and beta; the default alpha and beta, where it takes them)
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "leakyrelu": (lambda x, a: np.where(x >= 0, x, a * x), (0.01,)),
    "thresholdedrelu": (lambda x, a: np.where(x > a, x, 0), (1.0,)),
    "elu": (lambda x, a: np.where(x >= 0, x, a * np.expm1(x)), (1.0,)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
}


class _Recurrent(OpRun):
    """As in onnxruntime, a sequence of length 0 ends in a state of zeros."""

    default_activations: tuple[str, ...]

    def transition(
        self, f: list[Activation], x: Array, R: Array, Rb: Array, P: Array, h: Array, c: Array
    ) -> tuple[Array, Array]:
        """One step of a batch. `x` is the input's share of the gates."""
        raise NotImplementedError

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
        X, W, R, B, lengths, initial_h, initial_c, P = inputs + (None,) * (8 - len(inputs))
        self.settings, dtype = attributes, X.dtype
        if batch_first := attributes.get("layout"):
            X, initial_h, initial_c = (
                None if a is None else a.swapaxes(0, 1) for a in (X, initial_h, initial_c)
            )
        (steps, batch, _), (count, rows, hidden) = X.shape, R.shape
        lengths = np.full(batch, steps) if lengths is None else lengths
        if lengths.shape != (batch,) or (lengths < 0).any() or (lengths > steps).any():
            raise Error(f"expected {batch} sequence_lens from 0 to {steps}, got {lengths}")
        h, c = (or_zeros(state, count, batch, hidden) for state in (initial_h, initial_c))
        if not h.shape == c.shape == (count, batch, hidden):
            raise Error(f"expected an initial state for a batch of {batch}, got {list(h.shape)}")
        B, P = or_zeros(B, count, 2 * rows), or_zeros(P, count, 3 * hidden)
        Y, activations = np.zeros((steps, count, batch, hidden)), self._activations(count)
        for d in range(count):
            from_input = X.astype(np.float64) @ W[d].T + B[d, :rows]
            reverse = d == 1 or attributes["direction"] == "reverse"
            for t in reversed(range(steps)) if reverse else range(steps):
                live = t < lengths
                h[d, live], c[d, live] = self.transition(
                    activations[d],
                    from_input[t, live],
                    R[d],
                    B[d, rows:],
                    P[d],
                    h[d, live],
                    c[d, live],
                )
                Y[t, d, live] = h[d, live]
        h[:, lengths == 0] = c[:, lengths == 0] = 0
        if batch_first:
            Y, h, c = Y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
        return tuple(a.astype(dtype) for a in (Y, h, c)[: len(self.onnx_node.output)])

    def _activations(self, directions: int) -> list[list[Activation]]:
        settings, each = self.settings, len(self.default_activations)
        names = settings.get("activations") or self.default_activations * directions
        supplies = [
            iter([] if (given := settings.get(f"activation_{name}")) is None else given)
            for name in ("alpha", "beta")
        ]

        def bind(name: str) -> Activation:
            function, defaults = _ACTIVATIONS[name.lower()]
            parameters = [next(s, d) for s, d in zip(supplies, defaults, strict=False)]
            return lambda x: function(x, *parameters)

        return [
            [bind(name) for name in names[d * each : (d + 1) * each]] for d in range(directions)
        ]

    def _clipped(self, x: Array) -> Array:
        limit = self.settings.get("clip")
        return x if limit is None else np.clip(x, -limit, limit)


class LSTM(_Recurrent):
    default_activations = ("sigmoid", "tanh", "tanh")

    def transition(
        self, f: list[Activation], x: Array, R: Array, Rb: Array, P: Array, h: Array, c: Array
    ) -> tuple[Array, Array]:
        i, o, forget, g = np.split(x + h @ R.T + Rb, 4, axis=1)
        Pi, Po, Pf = np.split(P, 3)
        i = f[0](self._clipped(i + Pi * c))
        forget = (
            1 - i if self.settings.get("input_forget") else f[0](self._clipped(forget + Pf * c))
        )
        c = forget * c + i * f[1](self._clipped(g))
        return f[0](self._clipped(o + Po * c)) * f[2](c), c


class GRU(_Recurrent):
    default_activations = ("sigmoid", "tanh")

    def transition(
        self, f: list[Activation], x: Array, R: Array, Rb: Array, P: Array, h: Array, c: Array
    ) -> tuple[Array, Array]:
        (xz, xr, xn), (hz, hr, hn) = np.split(x, 3, axis=1), np.split(h @ R.T + Rb, 3, axis=1)
        z, r = f[0](self._clipped(xz + hz)), f[0](self._clipped(xr + hr))
        if self.settings.get("linear_before_reset"):
            hn = r * hn
        else:
            hn = (r * h) @ np.split(R, 3)[2].T + np.split(Rb, 3)[2]
        return (1 - z) * f[1](self._clipped(xn + hn)) + z * h, c


class RNN(_Recurrent):
    default_activations = ("tanh",)

    def transition(
        self, f: list[Activation], x: Array, R: Array, Rb: Array, P: Array, h: Array, c: Array
    ) -> tuple[Array, Array]:
        return f[0](self._clipped(x + h @ R.T + Rb)), c
