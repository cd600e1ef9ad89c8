"""Grouping rows into batches, and building each batch's feeds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxseq.analysis.roles import LENGTHS, MASK, POSITIONS
from onnxseq.batching.cells import Cells
from onnxseq.batching.inputs import Input
from onnxseq.ragged import unchecked
from onnxseq.runtime.feeds import Feeds

# How rows may share a batch.
PADDED, SAME_SHAPE, ALONE = "padded", "same shape", "alone"

_MOST_PADDING = 1.1  # a batch's longest row, over its shortest
_NUMBERS_IN_A_STEP = 256  # for rows that have no steps

Columns = Mapping[str, Cells]  # by input


class Batch(NamedTuple):
    feeds: Feeds
    rows: int
    real: np.ndarray | None  # [rows, steps]: which steps are not padding
    padded_here: bool


def split(
    inputs: Sequence[Input], columns: Columns, rows: np.ndarray, sharing: str, budget: int
) -> Iterator[np.ndarray]:
    """Batches of at most `budget` steps, padding included. A longer row is a batch by itself."""
    if sharing == ALONE:
        yield from rows[:, np.newaxis]
        return
    given = [x for x in inputs if x.name in columns]
    keys = [np.zeros(len(rows), np.int64)]
    steps = np.ones(len(rows), np.int64)
    for x in given:
        cells = columns[x.name]
        free = x.has_steps and (x.port.ragged or sharing == PADDED)
        keys += list(cells.shapes[rows, free:].T)
        if x.kind == LENGTHS:  # Outputs are often as long as the batch's longest row.
            keys.append(cells.values[cells.offsets[rows]].reshape(len(rows), -1)[:, 0])
        own = math.prod(cells.values.shape[1:]) // _NUMBERS_IN_A_STEP
        steps = np.maximum(
            steps, x.capacity or (count_steps(x, cells)[rows] if x.has_steps else own)
        )
    if sharing == PADDED:  # What an empty row gives often depends on how far it is padded.
        keys += [count_steps(x, columns[x.name])[rows] > 0 for x in given if x.has_steps]
    order = np.lexsort([steps, *keys] if sharing == PADDED else keys)
    changes = np.diff(np.stack(keys)[:, order]).any(axis=0)
    for group in np.split(order, np.flatnonzero(changes) + 1):
        counts, start = steps[group], 0
        totals = np.cumsum(counts)
        while start < len(group):
            if sharing == PADDED:
                stop = int(np.searchsorted(counts, counts[start] * _MOST_PADDING, "right"))
                stop = min(stop, start + budget // int(counts[stop - 1]))
            else:
                stop = int(np.searchsorted(totals, totals[start] - counts[start] + budget, "right"))
            stop = max(stop, start + 1)
            yield rows[group[start:stop]]
            start = stop


def build(inputs: Sequence[Input], columns: Columns, rows: np.ndarray, pad: bool) -> Batch:
    """Inputs that `columns` lacks are made from their leads."""
    taken = {name: cells.take(rows) for name, cells in columns.items()}
    feeds, real = {}, None
    for x in inputs:
        if (cells := taken.get(x.name)) is None:
            cells = _made(x, inputs, taken)
        shape = (*cells.shapes[0].tolist(), *cells.values.shape[1:])
        if x.port.ragged:
            feeds[x.port.lengths] = lengths = np.ascontiguousarray(cells.shapes[:, 0])
            feeds[x.name] = cells.values.reshape(lengths.sum(), *shape[1:])
            continue
        if x.capacity or (pad and x.has_steps):
            lengths = cells.shapes[:, 0]
            steps = x.capacity or max(int(lengths.max()), 1)
            sequences = unchecked(cells.values.reshape(lengths.sum(), *shape[1:]), lengths)
            array = sequences.to_padded("" if x.dtype.kind == "O" else x.padding or 0, steps)
            real = np.arange(steps) < lengths[:, np.newaxis]
        else:
            array = cells.values.reshape(len(rows), *shape)
        array = np.expand_dims(array, x.unit_axes)
        feeds[x.name] = np.asarray(
            array[0] if x.batch_axis is None else np.moveaxis(array, 0, x.batch_axis),
            x.dtype,
            order="C",
        )
    if real is not None:
        return Batch(feeds, len(rows), real, True)
    return Batch(feeds, len(rows), _real_steps(inputs, feeds), False)


def count_steps(x: Input, cells: Cells) -> np.ndarray:
    if x.has_steps:
        return cells.shapes[:, x.shape.index(None)]
    return np.full(len(cells.shapes), x.shape[0])


def _made(x: Input, inputs: Sequence[Input], columns: Columns) -> Cells:
    lead = next(other for other in inputs if other.name == x.lead)
    lengths = count_steps(lead, columns[lead.name])
    if x.kind == LENGTHS:
        return Cells.stacked(lengths.astype(x.dtype))
    values = np.full(lengths.sum(), x.real_value if x.kind == MASK else 0)
    if x.kind == POSITIONS:
        real = _real_entries(lead, inputs, columns, len(values))
        every = _count_before(np.ones_like(real), lengths)
        values = np.where(real, _count_before(real, lengths), every) + x.first_position
    elif x.separator is not None:
        ends = _count_before(columns[lead.name].values.reshape(-1) == x.separator, lengths)
        values = (ends > 0) & _real_entries(lead, inputs, columns, len(values))
    return Cells.ragged(values.astype(x.dtype), lengths)


def _real_entries(lead: Input, inputs: Sequence[Input], columns: Columns, count: int) -> np.ndarray:
    """Which steps of `lead`, end to end, are not padding that the rows came with."""
    masks = [x for x in inputs if x.kind == MASK and x.lead == lead.name and x.name in columns]
    for marker in (*masks, lead):
        values = columns[marker.name].values.reshape(-1)
        if marker.padding is not None and not marker.is_ambiguous and len(values) == count:
            return ~marker.is_padding(values)
    return np.ones(count, bool)


def _count_before(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each step, how many earlier ones of its row are flagged."""
    totals = np.concatenate([[0], np.cumsum(flags)])
    return totals[:-1] - np.repeat(totals[np.cumsum(lengths) - lengths], lengths)


def _real_steps(inputs: Sequence[Input], feeds: Feeds) -> np.ndarray | None:
    """For rows that came padded, with their own mask or lengths."""
    markers = [x for x in inputs if x.marks_their_padding and x.lead]
    if len({x.lead for x in markers}) != 1:
        return None
    marker = max(markers, key=lambda x: x.kind == MASK)  # A mask also shows padding on the left.
    return marker.real(feeds[marker.name])
