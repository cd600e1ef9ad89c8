"""Copies a file's weights out as float32, once for each set of tied ones."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnxseq.nn.flow import Refusal


class Weight(NamedTuple):
    """`stored`, reshaped to `sizes` and transposed by `order`, has the layer's elements in turn."""

    stored: np.ndarray
    sizes: list[int]
    order: list[int]
    shape: tuple[int, ...]


class Weights:
    def __init__(self, file_size: int) -> None:
        self.narrowed = False  # from float64
        self._room = file_size
        self._copies: dict[object, tuple[np.ndarray, list[int], list[int]]] = {}

    def take(self, view: np.ndarray) -> Weight:
        """Views of the same numbers are tied, even if one is transposed or flattened."""
        if view.dtype.kind != "f":
            raise Refusal(f"expected weights that are floats, got {view.dtype.name}")
        axes = [(s, n) for s, n in zip(view.strides, view.shape, strict=True) if n > 1]
        in_memory = sorted(range(len(axes)), key=lambda axis: -axes[axis][0])
        key = (view.ctypes.data, view.dtype.str, _runs([axes[axis] for axis in in_memory]))
        sizes, order = [n for _, n in axes], list(range(len(axes)))
        if key not in self._copies:
            self._copies[key] = self._copy(view), sizes, in_memory
        stored, first_sizes, first_in_memory = self._copies[key]
        if (sizes, in_memory) == (first_sizes, first_in_memory):
            return Weight(stored, sizes, order, view.shape)
        if first_in_memory == sorted(first_in_memory):
            first_sizes, first_in_memory = [sizes[axis] for axis in in_memory], order
        elif [first_sizes[a] for a in first_in_memory] != [sizes[a] for a in in_memory]:
            raise Refusal("its weight is tied to another that is both transposed and reshaped")
        order = [first_in_memory[in_memory.index(axis)] for axis in order]
        return Weight(stored, first_sizes, order, view.shape)

    def _copy(self, view: np.ndarray) -> np.ndarray:
        # Strides of zero, or views that overlap, could describe any number of weights.
        self._room -= math.prod(view.shape)
        if self._room < 0:
            raise Refusal("the model has more weights than its file has bytes")
        self.narrowed |= view.itemsize > 4
        with np.errstate(all="ignore"):
            return np.array(view, np.float32, order="C")


def _runs(axes: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Strides and sizes, with axes that continue each other made one."""
    runs: list[tuple[int, int]] = []
    for stride, size in axes:
        if runs and runs[-1][0] == stride * size:
            size *= runs.pop()[1]
        runs.append((stride, size))
    return tuple(runs)
