"""Attention within each sequence."""

from __future__ import annotations

import numpy as np

from onnxseq.errors import Error
from onnxseq.graph.building import dims, merge_leading, reshape, shaped, size
from onnxseq.nn.dense import affine
from onnxseq.nn.flow import Flows, Refusal
from onnxseq.nn.layer import Layer, generator, uniform
from onnxseq.nn.scope import Scope
from onnxseq.ops.attention import Attention


class SelfAttention(Layer):
    """Multi-head attention of each step to every step of its sequence, `[steps, features]`.

    The weights are those of PyTorch's `MultiheadAttention`, under the same names.
    """

    def __init__(
        self, features: int, heads: int, *, bias: bool = True, seed: int | None = None
    ) -> None:
        super().__init__(features, heads, bias=(bias, True))
        self._expect_integers(1, features=features, heads=heads)
        if features % heads:
            raise Error(f"{self._label()}: expected features to be a multiple of heads")
        self._features, self._heads, rng = features, heads, generator(seed)
        for prefix, rows in (("in_proj_", 3 * features), ("out_proj.", features)):
            self._weights[prefix + "weight"] = uniform(rng, features, rows, features)
            if bias:
                self._weights[prefix + "bias"] = np.zeros(rows, np.float32)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        op, x = scope.op, scope.features(x, self._features)
        steps, lengths, shape = x.value, x.lengths, dims(x.value)
        if x.rank not in ((2,) if lengths is not None or x.stacked else (2, 3)):
            raise Refusal(f"expected [steps, features], got an input of rank {x.rank}")
        if lengths is not None:
            scope.axis(x, 0)
        elif len(shape) == 2:
            scope.axis(x, 0)
            lengths = shaped(size(op, steps), [1])
        else:
            lengths = shaped(op.Expand(size(op, steps, 1), size(op, steps)), shape[:1])
            steps = merge_leading(op, steps)
        qkv = affine(op, steps, scope.weight("in_proj_weight"), scope.weight("in_proj_bias"))
        parts = op.Split(qkv, axis=1, num_outputs=3, _outputs=3)
        parts = [shaped(part, [dims(steps)[0], self._features]) for part in parts]
        mixed = scope.emit(Attention(self._heads), *parts, lengths)
        y = affine(op, mixed, scope.weight("out_proj.weight"), scope.weight("out_proj.bias"))
        return x.holding(y if len(shape) == 2 else reshape(op, y, op.Shape(x.value), shape))
