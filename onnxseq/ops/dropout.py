"""The domain `onnxseq.dropout`: masks that a seed decides, the same on every backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import (
    FLOAT,
    Op,
    cast,
    constant,
    count_to,
    dims,
    dtype_of,
    rank,
    reshape_like,
    shaped,
)
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit

Array = np.ndarray
UINT64 = ir.DataType.UINT64
MOST_AXES = 8
RATIO = "a ratio from 0 to 1"
_RANKS = f"x of rank {MOST_AXES} at most, and a seed and a ratio of rank 0"
_BITS = 24  # of a uniform draw, which is what float32 holds
# SplitMix64, less its last shift, which does not touch the high bits that we use.
_INCREMENT, _ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Dropping(Operator):
    """A fused operator with attributes that stand for Dropout nodes, which only training reads."""

    @property
    def ratios(self) -> dict[str, Any]:
        return {name: v for name, v in self.attributes().items() if name.endswith("dropout")}

    @property
    def drops(self) -> bool:
        return any(self.ratios.values())

    def check_ratios(self) -> None:
        for ratio in self.ratios.values():
            self.expect(isinstance(ratio, float | np.floating) and 0 <= ratio <= 1, RATIO)

    def with_dropout(self, op: Op, next_seed: Callable[[], ir.Value], *values: Any) -> ir.Value:
        """Its result in training."""
        raise NotImplementedError


class Draws(NamedTuple):
    """The dropout at one place of a training step."""

    ratio: float
    seed: ir.Value

    def applied(self, op: Op, x: ir.Value) -> ir.Value:
        return emit(op, SeededDropout(), x, self.seed, constant(op, self.ratio, FLOAT))


def dropped_array(x: Array, indices: Array, seed: Array, ratio: Any) -> Array:
    def scrambled(z: Array) -> Array:
        z = z * np.uint64(_INCREMENT)
        for bits, factor in _ROUNDS:
            z = (z ^ (z >> np.uint64(bits))) * np.uint64(factor)
        return z

    draws = scrambled(indices.astype(np.uint64) + scrambled(seed.astype(np.uint64)))
    is_kept = (draws >> np.uint64(64 - _BITS)) >= np.float32(ratio) * 2.0**_BITS
    return np.where(is_kept, x * (1 / (1 - np.float32(ratio))), 0)


def kept_at(op: Op, indices: ir.Value, seed: ir.Value, ratio: ir.Value) -> ir.Value:
    def shifted(z: ir.Value, bits: int) -> ir.Value:
        return op.BitShift(z, constant(op, bits, UINT64), direction="RIGHT")

    def scrambled(z: ir.Value) -> ir.Value:
        z = op.Mul(z, constant(op, _INCREMENT, UINT64))
        for bits, factor in _ROUNDS:
            z = op.Mul(op.BitwiseXor(z, shifted(z, bits)), constant(op, factor, UINT64))
        return z

    draws = scrambled(op.Add(op.Cast(indices, to=UINT64), scrambled(op.Cast(seed, to=UINT64))))
    top = op.Cast(shifted(draws, 64 - _BITS), to=FLOAT)
    return op.GreaterOrEqual(top, op.Mul(ratio, 2.0**_BITS))


def kept_of(op: Op, x: ir.Value, seed: ir.Value, ratio: ir.Value) -> ir.Value:
    return reshape_like(op, kept_at(op, count_to(op, op.Size(x)), seed, ratio), x)


def dropped(op: Op, x: ir.Value, kept: ir.Value, ratio: ir.Value) -> ir.Value:
    scale = cast(op, op.Reciprocal(op.Sub(1.0, ratio)), dtype_of(x))
    return op.Where(kept, op.Mul(x, scale), constant(op, 0, dtype_of(x)))


@operator("onnxseq.dropout")
class SeededDropout(Operator):
    """Sets a share `ratio` of `x` to zero, and divides the rest by `1 - ratio`.

    Element `i` of the flattened `x` stays if the top 24 bits of `mix(mix(seed) + i)` are at least
    `ratio * 2**24`. `mix(z)` is SplitMix64's output number `z`, less its last shift. `seed` is an
    `int64`.
    """

    dtypes = ("float32",)

    def label(self) -> str:
        return "Dropout"

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        for dtype in dtypes[1:2]:
            self.expect(dtype in (None, "int64"), "a seed of type int64", dtype)
        super().check_types([None if i == 1 else dtype for i, dtype in enumerate(dtypes)])

    def reference(self, x: Array, seed: Array, ratio: Array) -> Array:
        self.expect(x.ndim <= MOST_AXES and seed.ndim == ratio.ndim == 0, _RANKS)
        self.expect(0 <= ratio <= 1, RATIO)
        return dropped_array(x, np.arange(x.size).reshape(x.shape), seed, ratio).astype(x.dtype)

    def lower(self, op: Op, x: ir.Value, seed: ir.Value, ratio: ir.Value) -> ir.Value:
        self.expect(rank(x) <= MOST_AXES and rank(seed) == rank(ratio) == 0, _RANKS)
        wrong = op.Not(op.And(op.GreaterOrEqual(ratio, 0.0), op.LessOrEqual(ratio, 1.0)))
        seed = checks.guard(op, seed, wrong, self.label(), RATIO)
        return shaped(dropped(op, x, kept_of(op, x, seed, ratio), ratio), dims(x))

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, *settings: ir.Value) -> ir.Value:
        return emit(op, self, dy, *settings)
