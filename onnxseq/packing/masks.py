"""Which positions are real, going by lengths or by what attention may look at."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxseq.ops.graph import BOOL, FLOAT, INT64, Op, count_to, shaped, vector
from onnxseq.packing.facts import Facts
from onnxseq.packing.layout import Sizes

# A key with a bias below SHUT has no weight beside one with a bias above OPEN. The weakest mask in
# use is -10000.
SHUT, OPEN = -5000.0, -2500.0


@dataclass(frozen=True)
class Marker:
    """The input through which the caller says where the padding is."""

    name: str
    kind: str  # "lengths", "mask", or "ids" that have a padding token
    padding: int = 0
    time_major: bool = False

    def real(self, array: np.ndarray, steps: int) -> np.ndarray:
        if self.kind == "lengths":
            return np.arange(steps) < array[:, np.newaxis]
        return (array.T if self.time_major else array) != self.padding


def find_marker(
    real: Sequence[np.ndarray], sources: frozenset[ir.Value], facts: Facts, sizes: Sizes
) -> Marker | None:
    """Keys that nothing looks at are padding only if the caller marked exactly those."""

    def candidates(name: str, shape: object, arrays: Sequence[np.ndarray]) -> Iterator[Marker]:
        if shape == [sizes["B"]]:
            yield Marker(name, "lengths")
        kind = "mask" if all(np.isin(array, (0, 1)).all() for array in arrays) else "ids"
        for time_major, order in enumerate(("BT", "TB")):
            if shape == [sizes[symbol] for symbol in order]:
                yield from (Marker(name, kind, padding, bool(time_major)) for padding in (0, 1))

    if all(flags.all() for flags in real):
        return None
    for source in sorted(sources, key=lambda value: str(value.name)):
        arrays = facts.arrays(source) or []
        for marker in candidates(str(source.name), facts.shape(source), arrays):
            # The last run has holes, which a model that only counts its mask does not see.
            pairs = list(zip(arrays, real, strict=True))[: max(len(real) - 1, 1)]
            if all(np.array_equal(marker.real(a, flags.shape[1]), flags) for a, flags in pairs):
                return marker
    return None


def open_keys(bias: np.ndarray, batch: int) -> np.ndarray:
    return np.broadcast_to(bias.max((1, 2)) > SHUT, (batch, bias.shape[3]))


def from_lengths(op: Op, lengths: ir.Value, steps: ir.Value) -> ir.Value:
    return _flags(op.Less(count_to(op, steps), op.Unsqueeze(lengths, [1])))


def from_biases(
    op: Op, biases: Sequence[ir.Value], batch: ir.Value, steps: ir.Value, picks: Sequence[ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """The real positions, and those to compute.

    A position that the model picks out, as a pooler does the first, is computed even if masked. A
    query with every key shut spreads its weight over the padding, so its row is computed whole.
    """
    seen = (op.Greater(op.ReduceMax(bias, [1, 2], keepdims=0), SHUT) for bias in biases)
    kept = real = op.Expand(functools.reduce(op.Or, seen), vector(op, batch, steps))
    times = count_to(op, steps)
    for position in picks:
        kept = op.Or(kept, op.Equal(times, op.Mod(op.Cast(position, to=INT64), steps)))
    best = (op.ReduceMin(op.ReduceMax(bias, [3], keepdims=0), [1], keepdims=0) for bias in biases)
    blind = op.And(kept, op.Less(functools.reduce(op.Min, best), OPEN))
    kept = op.Or(kept, op.Cast(op.ReduceMax(op.Cast(blind, to=FLOAT), [1]), to=BOOL))
    return _flags(real), _flags(kept)


def _flags(x: ir.Value) -> ir.Value:
    x.dtype = BOOL
    return shaped(x, [None, None])
