"""Cutting a batch's outputs into rows, and pooling their steps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxseq.batching.batches import Batch
from onnxseq.batching.cells import Cells, Shape, flattened_axes
from onnxseq.errors import Error
from onnxseq.model.signature import Port

POOLS = ("mean", "max", "first", "last")


@dataclass(frozen=True)
class Output:
    port: Port
    shape: Shape | None  # of a row, before pooling; None if not even its rank is known
    batch_axis: int | None  # None if rows run one by one, and each gets the whole output
    time_axis: int | None = None  # in `shape`
    per_step: bool = False  # whether that axis has one entry for each step of the input
    pool: str | None = None
    normalize: bool = False

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def row_shape(self) -> Shape | None:
        if self.shape is None or not self.pool:
            return self.shape
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.time_axis)

    @property
    def width(self) -> int:
        """The numbers in one step or, without steps, in one row."""
        return math.prod(size or 1 for size in self.shape or ())

    @property
    def dtype(self) -> np.dtype:
        dtype = np.dtype(self.port.dtype)
        return np.dtype(np.float32) if self.pool == "mean" and dtype.kind != "f" else dtype

    def reduced(self, pool: str | None, normalize: bool) -> Output:
        """Pooled if it has steps of numbers, and normalised if it then holds vectors of floats."""
        has_steps, rank = self.time_axis is not None, len(self.shape or ())
        output = replace(self, pool=pool if has_steps and self.dtype.kind in "biuf" else None)
        ends_in_steps = not output.pool and self.time_axis == rank - 1
        is_vectors = output.dtype.kind == "f" and rank > has_steps and not ends_in_steps
        return replace(output, normalize=normalize and is_vectors)

    def no_rows(self) -> Cells:
        shape = self.row_shape or ()
        axes = flattened_axes(shape)
        values = np.empty([0, *(size or 0 for size in shape[axes:])], self.dtype)
        return Cells.of(values, np.empty((0, axes), np.int64))

    def cut(self, results: Mapping[str, np.ndarray], batch: Batch) -> Cells:
        values, lengths = self._sequences(results, batch)
        if self.pool and lengths is not None:
            values, lengths = _pool(self.pool, values.astype(self.dtype, copy=False), lengths), None
        if self.normalize:
            values = _normalized(values)
        cells = Cells.stacked(values) if lengths is None else Cells.ragged(values, lengths)
        if (rows := len(cells.shapes)) != batch.rows:
            raise Error(f"output {self.name} has {rows} rows for {batch.rows} given")
        shape = self.row_shape
        axes = values.ndim - 1 + cells.shapes.shape[1] if shape is None else flattened_axes(shape)
        cells = cells.flatten_to(axes)
        if shape is not None and cells.values.shape[1:] != shape[axes:]:
            got = list(results[self.name].shape)
            raise Error(f"output {self.name} is declared as {self.port}, but came as {got}")
        return cells

    def _sequences(
        self, results: Mapping[str, np.ndarray], batch: Batch
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The steps end to end and their lengths, or else `[rows, ...]` and None."""
        y = np.asarray(results[self.name])
        if self.port.ragged:
            return y, results[self.port.lengths]
        y = y[np.newaxis] if self.batch_axis is None else np.moveaxis(y, self.batch_axis, 0)
        if self.time_axis is None or not (self.pool or (batch.padded_here and self.per_step)):
            return y, None
        y = np.moveaxis(y, self.time_axis + 1, 1)
        real = np.ones(y.shape[:2], bool)
        if batch.real is not None and (self.per_step or batch.real.shape == real.shape):
            steps = min(y.shape[1], batch.real.shape[1])
            real[:, :steps], real[:, steps:] = batch.real[:, :steps], False
        return y[real], real.sum(axis=1)


def _normalized(values: np.ndarray) -> np.ndarray:
    """Worked out in float64, with no array of that type as large as `values`."""
    squares = np.einsum("...i,...i", values, values, dtype=np.float64)[..., np.newaxis]
    with np.errstate(invalid="ignore"):
        norms = np.where(squares == 0, 1, np.sqrt(squares))
        return np.divide(values, norms, out=np.empty_like(values), casting="same_kind")


def _pool(how: str, values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """An empty sequence gives zeros."""
    pooled = np.zeros((len(lengths), *values.shape[1:]), values.dtype)
    filled = lengths > 0
    stops, counts = np.cumsum(lengths)[filled], lengths[filled]
    if how in ("first", "last"):
        pooled[filled] = values[stops - counts if how == "first" else stops - 1]
    elif how == "max":
        pooled[filled] = np.maximum.reduceat(values, stops - counts)
    else:
        with np.errstate(invalid="ignore"):
            sums = np.add.reduceat(values, stops - counts, dtype=np.float64)
        pooled[filled] = sums / counts.reshape(-1, *[1] * (values.ndim - 1))
    return pooled
