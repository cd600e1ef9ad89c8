"""Convolution along time."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.graph.building import dims, reshape, size, vector
from onnxseq.nn.dense import affine
from onnxseq.nn.flow import Flow, Flows
from onnxseq.nn.layer import Layer, generator, uniform
from onnxseq.nn.scope import Scope
from onnxseq.nn.sequences import Sequences
from onnxseq.ops.variable_length import Unfold


class Conv1d(Layer):
    """PyTorch's Conv1d on `[steps, channels]`. Each sequence is padded with zeros by itself.

    `weight` is `[out_channels, in_channels, kernel_size]`. `padding` is a number of steps on each
    side, a pair `(before, after)`, `"same"` or `"valid"`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int = 1,
        bias: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=(stride, 1),
            padding=(padding, 0),
            dilation=(dilation, 1),
            bias=(bias, True),
        )
        self._expect_integers(1, in_channels=in_channels, out_channels=out_channels)
        self._expect_integers(1, kernel_size=kernel_size, stride=stride, dilation=dilation)
        reach = dilation * (kernel_size - 1)
        if isinstance(padding, str):
            if padding not in ("same", "valid") or (padding == "same" and stride != 1):
                raise Error(f'{self._label()}: expected padding "valid", or "same" with stride 1')
            padding = (reach // 2, reach - reach // 2) if padding == "same" else 0
        pair: Any = padding
        before, after = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, pair)
        for side in (before, after):
            self._expect_integers(0, padding=side)
        self._unfold = Unfold(kernel_size, stride, dilation, before, after)
        rng, fan_in = generator(seed), in_channels * kernel_size
        self._weights["weight"] = uniform(rng, fan_in, out_channels, in_channels, kernel_size)
        if bias:
            self._weights["bias"] = uniform(rng, fan_in, out_channels)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        out_channels, in_channels, kernel = self._weights["weight"].shape
        x, op = scope.features(x, in_channels), scope.op
        weight = op.Reshape(
            op.Transpose(scope.weight("weight"), perm=[0, 2, 1]),
            [out_channels, kernel * in_channels],
        )
        return convolve(scope, x, self._unfold, weight, scope.weight("bias"))


def convolve(
    scope: Scope, x: Flow, unfold: Unfold, weight: ir.Value, bias: ir.Value | None
) -> Flow:
    """`weight` is `[out_channels, kernel_size * in_channels]`, one step after another."""
    op, batch, width = scope.op, Sequences(scope, x), dims(weight)[1]
    assert isinstance(width, int)
    windows, lengths = scope.emit(unfold, batch.values, batch.lengths)
    windows = reshape(op, windows, vector(op, size(op, windows), width), [None, width])
    y = affine(op, windows, weight, bias)
    if unfold.needed == unfold.stride == 1:
        return batch.like_input(y)
    scope.needs_steps(max(unfold.needed, 0))
    scope.step_stride *= unfold.stride
    if x.lengths is not None:
        return Flow(y, lengths)
    scope.needs(dims(x.value)[-2], max(unfold.needed, 0) * scope.step_stride)
    return batch.with_steps(y, unfold.count_windows(op, batch.steps), None)
