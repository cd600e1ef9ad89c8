"""Which positions are real, going by lengths or by what attention may look at."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts, Size, fixed
from onnxseq.analysis.layout import Sizes
from onnxseq.graph.building import BOOL, FLOAT, INT64, Op, count_to, shaped, vector

# A key with a bias below SHUT has no weight beside one with a bias above OPEN. The weakest mask in
# use is -10000.
SHUT, OPEN = -5000.0, -2500.0


@dataclass(frozen=True)
class Marker:
    """The input through which the caller says where the padding is."""

    name: str
    kind: str  # "lengths", "mask", or "ids" that have a padding token
    padding: float = 0
    time_major: bool = False
    spare: tuple[int, ...] = ()  # its axes of size 1

    def rows(self, array: np.ndarray) -> np.ndarray:
        array = array.squeeze(self.spare)
        return array.T if self.time_major else array

    def real(self, array: np.ndarray, steps: int) -> np.ndarray:
        if self.kind == "lengths":
            return np.arange(steps) < self.rows(array)[:, np.newaxis]
        if self.kind == "mask" and self.padding:
            return self.rows(array) == 0
        return self.rows(array) != self.padding


def find_marker(
    real: Sequence[np.ndarray], sources: frozenset[ir.Value], facts: Facts, sizes: Sizes
) -> Marker | None:
    """Keys that nothing looks at are padding only if the caller marked exactly those."""

    def candidates(name: str, shape: list[Size], array: np.ndarray, flags: Any) -> Iterator[Marker]:
        varying = [size for size in shape if fixed(size) != 1 or size in sizes.values()]
        spare = tuple(axis for axis, size in enumerate(shape) if size not in varying)
        if varying == [sizes["B"]]:
            yield Marker(name, "lengths", spare=spare)
        for order in ("BT", "TB"):
            if varying == [sizes[symbol] for symbol in order]:
                marker = Marker(name, "ids", 0, order == "TB", spare)
                rows = marker.rows(array)
                kind = "mask" if np.isin(rows[flags], (0, 1)).all() else "ids"
                yield replace(marker, kind=kind, padding=rows[~flags][0].item())

    run = next((i for i, flags in enumerate(real) if not flags.all()), None)
    if run is None:
        return None
    for source in sorted(sources, key=lambda value: str(value.name)):
        if (arrays := facts.arrays(source)) is None:
            continue
        for marker in candidates(str(source.name), facts.dims(source), arrays[run], real[run]):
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
