"""One input or output of some rows: an array per row, of shapes that may differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxseq.arrow_lists import Unnested

Shape = tuple[int | None, ...]  # of one row; None where rows may differ
Faults = dict[int, str]  # what is wrong, by row


class Cells(NamedTuple):
    """The axes up to the last that varies are flattened into the first axis of `values`."""

    values: np.ndarray  # [entries, *the other axes]
    shapes: np.ndarray  # [rows, flattened axes]
    offsets: np.ndarray  # [rows + 1], into `values`; a bad row has no entries

    @classmethod
    def of(cls, values: np.ndarray, shapes: np.ndarray) -> Cells:
        return cls(values, shapes, _offsets(shapes.prod(axis=1)))

    @classmethod
    def stacked(cls, values: np.ndarray) -> Cells:
        """From `[rows, ...]`."""
        return cls.of(values, np.empty((len(values), 0), np.int64))

    @classmethod
    def ragged(cls, values: np.ndarray, lengths: np.ndarray) -> Cells:
        """From `[total steps, ...]`."""
        return cls.of(values, lengths[:, np.newaxis])

    @classmethod
    def join(cls, parts: Sequence[Cells]) -> Cells:
        if len(parts) == 1:
            return parts[0]
        values, shapes, _ = zip(*parts, strict=True)
        return cls.of(np.concatenate(values), np.concatenate(shapes))

    def take(self, rows: np.ndarray) -> Cells:
        """`rows` is not empty. A run of neighbours is not copied."""
        starts, stops = self.offsets[rows], self.offsets[rows + 1]
        offsets = _offsets(stops - starts)
        if (starts[1:] == stops[:-1]).all():
            values = self.values[starts[0] : stops[-1]]
        else:
            shifts = np.repeat(starts - offsets[:-1], stops - starts)
            values = self.values.take(shifts + np.arange(offsets[-1]), axis=0)
        return Cells(values, self.shapes[rows], offsets)

    def flatten_to(self, axes: int) -> Cells:
        """The same rows, with this many of their axes flattened."""
        if (more := axes - self.shapes.shape[1]) <= 0:
            return self
        moved, kept = self.values.shape[1 : more + 1], self.values.shape[more + 1 :]
        values = self.values.reshape(len(self.values) * math.prod(moved), *kept)
        return Cells.of(values, np.hstack([self.shapes, np.tile(moved, (len(self.shapes), 1))]))

    def scalars(self, missing: object) -> np.ndarray:
        """The one value of each row, and `missing` for a bad row."""
        values = np.full(len(self.shapes), missing, self.values.dtype)
        values[np.diff(self.offsets) > 0] = self.values
        return values

    def levels(self) -> list[np.ndarray]:
        """The lengths of the nested lists that hold `values`, outermost first."""
        shapes = self.shapes
        return [np.repeat(shapes[:, i], shapes[:, :i].prod(axis=1)) for i in range(shapes.shape[1])]

    def faults(self, wrong: np.ndarray, message: str) -> Faults:
        """The rows where `wrong`, which is shaped like `values`, is true. `{}` shows the value."""
        if not wrong.any():
            return {}
        positions = np.flatnonzero(wrong)
        owners = np.searchsorted(self.offsets, positions // wrong[0].size, "right") - 1
        rows, first = np.unique(owners, return_index=True)
        values = self.values.reshape(-1)[positions[first]]
        return {row: message.format(v) for row, v in zip(rows.tolist(), values, strict=True)}


def flattened_axes(shape: Shape) -> int:
    return max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)


def show(shape: Shape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def assemble(nested: Unnested, count: int, shape: Shape, faults: Faults) -> Cells:
    """`count` rows of lists as deep as `shape` is long. Rows that do not fit go into `faults`."""
    for depth, positions in nested.nulls.items():
        for row in nested.rows_of(depth, positions).tolist():
            faults.setdefault(row, "has a null in it" if depth else "is null")
    shapes = np.zeros((count, len(shape)), np.int64)
    owners = np.arange(count)
    for axis, (size, lengths) in enumerate(zip(shape, nested.levels, strict=True)):
        if axis:
            owners = np.repeat(owners, nested.levels[axis - 1])
        shapes[owners, axis] = lengths
        expected = shapes[owners, axis] if size is None else np.broadcast_to(size, len(lengths))
        for at in np.flatnonzero(lengths != expected).tolist():
            faults.setdefault(
                int(owners[at]),
                f"expected shape {show(shape)}, got a list of {lengths[at]} "
                f"where one of {expected[at]} belongs",
            )
    axes, leaves = flattened_axes(shape), nested.leaves
    for axis, size in enumerate(shape):
        if size is not None:  # An empty row does not show it.
            shapes[:, axis] = size
    sizes = shapes[:, :axes].prod(axis=1)
    if faults:
        good = np.ones(count, bool)
        good[list(faults)] = False
        leaves = leaves[np.repeat(good[owners], nested.levels[-1]) if shape else good]
        sizes *= good
    fixed = [size or 0 for size in shape[axes:]]
    return Cells(leaves.reshape(sizes.sum(), *fixed), shapes[:, :axes], _offsets(sizes))


def as_type(cells: Cells, dtype: np.dtype, faults: Faults) -> Cells:
    """Rows with a value that would change by more than rounding go into `faults`."""
    values = cells.values
    if values.dtype == dtype:
        return cells
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        lost = cast != values if dtype.kind in "biu" else np.isinf(cast) & ~np.isinf(values)
    faults |= cells.faults(lost, f"has the value {{}}, which {dtype} cannot hold") | faults
    return cells._replace(values=cast)


def _offsets(sizes: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets
