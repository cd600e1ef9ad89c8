"""Layers with weights that treat each position by itself."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.graph.building import INT64, Op, dims, rank, shaped
from onnxseq.graph.checks import check_name
from onnxseq.nn.flow import Flows, Refusal, one_tensor
from onnxseq.nn.layer import Layer, generator, uniform
from onnxseq.nn.scope import Scope


class Linear(Layer):
    """`x @ weight.T + bias` on the last axis. `weight` is `[out_features, in_features]`."""

    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = True, seed: int | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias=(bias, True))
        self._expect_integers(1, in_features=in_features, out_features=out_features)
        rng = generator(seed)
        self._weights["weight"] = uniform(rng, in_features, out_features, in_features)
        if bias:
            self._weights["bias"] = uniform(rng, in_features, out_features)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = scope.features(x, self._weights["weight"].shape[1])
        return x.holding(affine(scope.op, x.value, scope.weight("weight"), scope.weight("bias")))


def affine(op: Op, x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
    if rank(x) == 2:
        y = op.Gemm(x, weight, bias, transB=1)
    else:
        y = op.MatMul(x, op.Transpose(weight))
        y = y if bias is None else op.Add(y, bias)
    return shaped(y, [*dims(x)[:-1], dims(weight)[0]])


class Embedding(Layer):
    """Row `id` of `weight`, `[count, features]`, for each id. An id out of range is an error."""

    def __init__(self, count: int, features: int, *, seed: int | None = None) -> None:
        super().__init__(count, features)
        self._expect_integers(1, count=count, features=features)
        self._weights["weight"] = generator(seed).standard_normal((count, features), np.float32)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x, op, count = one_tensor(x), scope.op, len(self._weights["weight"])
        if x.dtype not in (ir.DataType.INT32, INT64):
            raise Refusal(f"expected ids of type int32 or int64, got {x.dtype.numpy()}")
        # Gather would count a negative id from the end.
        ids = shaped(op.Where(op.Less(x.value, 0), count, x.value), dims(x.value))
        name = check_name(scope.label, f"ids from 0 to {count - 1}")
        return x.holding(op.Gather(scope.weight("weight"), ids, _name=name))


class LayerNorm(Layer):
    """Normalises the last axis, then scales by `weight` and adds `bias`."""

    def __init__(self, features: int, *, eps: float = 1e-5) -> None:
        super().__init__(features, eps=(eps, 1e-5))
        self._expect_integers(1, features=features)
        if not (isinstance(eps, int | float | np.floating) and 0 <= eps < np.inf):
            raise Error(f"{self._label()}: expected eps to be a number, 0 or more")
        self._eps = float(eps)
        self._weights["weight"] = np.ones(features, np.float32)
        self._weights["bias"] = np.zeros(features, np.float32)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = scope.features(x, len(self._weights["weight"]))
        weight, bias = scope.weight("weight"), scope.weight("bias")
        return x.holding(scope.op.LayerNormalization(x.value, weight, bias, epsilon=self._eps))
