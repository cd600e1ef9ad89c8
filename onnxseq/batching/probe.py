"""Runs a model on made-up rows, to learn its outputs' axes and how rows may share a batch.

Exporters name axes as they like, and a graph does not say whether padding reaches a result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onnxseq.analysis.inputs import fill
from onnxseq.analysis.roles import DATA
from onnxseq.batching.batches import ALONE, PADDED, SAME_SHAPE, Batch, Columns, build
from onnxseq.batching.cells import Cells, flattened_axes
from onnxseq.batching.inputs import Input, padded_inputs
from onnxseq.batching.outputs import Output
from onnxseq.checking.compare import Results, compare
from onnxseq.errors import Error
from onnxseq.model.signature import Port
from onnxseq.runtime.runner import Runner

_LENGTHS = np.array([5, 5, 5, 11, 8])  # The first three rows need no padding.
_SCALES = (1, 8, 200)  # Some models need many steps.
_MOST_NUMBERS = 2**24  # in one made-up row
_LARGEST_UNIT = 1e3  # Larger results are likely scores that are shut out, and would hide the rest.
_MIXES_ROWS = "the model lets the rows of a batch affect each other"


def probe(
    runner: Runner, inputs: Sequence[Input], ports: list[Port]
) -> tuple[list[Output], str, str | None]:
    """The outputs, how rows may share a batch, and why if they unexpectedly may not."""
    stacked = any(x.batch_axis is not None for x in inputs)
    least = runner.signature.ample_sizes.get("steps", 0)
    most = min((x.capacity for x in inputs if x.capacity), default=None)
    for scale in _SCALES if least < _MOST_NUMBERS else ():
        try:
            trial = _Trial(runner, inputs, np.clip(_LENGTHS * scale + least, 0, most))
        except Error:
            continue
        return trial.conclude(ports, stacked)
    outputs = [_declared(port, inputs, stacked) for port in ports]
    return outputs, ALONE, "the model does not run on made-up rows" if stacked else None


class _Trial:
    def __init__(self, runner: Runner, inputs: Sequence[Input], lengths: np.ndarray) -> None:
        self.runner, self.inputs, self.lengths = runner, inputs, lengths
        rng, ample = np.random.default_rng(0), runner.signature.ample_sizes
        self.columns: Columns = {
            x.name: _rows_of(x, lengths, max(ample.values(), default=0) + 2, rng)
            for x in inputs
            if x.lead is None
        }
        self.alone = [self._run([row]) for row in range(len(lengths))]

    def _batch(self, rows: Sequence[int], pad: bool = False) -> Batch:
        return build(self.inputs, self.columns, np.array(rows), pad)

    def _run(self, rows: Sequence[int], pad: bool = False) -> Results:
        return self.runner.results(self._batch(rows, pad).feeds)

    def conclude(self, ports: list[Port], stacked: bool) -> tuple[list[Output], str, str | None]:
        together = None
        if all(x.takes_batches for x in self.inputs):
            with suppress(Error):
                together = self._run([0, 1, 2])
        outputs = [self._output(port, together, stacked) for port in ports]
        if together is None:
            return outputs, ALONE, "the model takes no batches" if stacked else None
        if any(output.batch_axis is None for output in outputs):
            return outputs, ALONE, "an output has no batch axis"
        if not self._agrees(outputs, [0, 1, 2], False):
            return outputs, ALONE, _MIXES_ROWS
        if any(x.port.ragged for x in self.inputs):
            if self._agrees(outputs, [2, 3, 4], False):
                return outputs, SAME_SHAPE, None
            if not any(x.has_steps and not x.port.ragged for x in self.inputs):
                return outputs, ALONE, _MIXES_ROWS
        elif (
            _can_pad(self.inputs)
            and _show_small_changes(outputs)
            and self._agrees(outputs, [2, 3, 4], True)
        ):
            return outputs, PADDED, None
        return outputs, SAME_SHAPE, None

    def _output(self, port: Port, together: Results | None, stacked: bool) -> Output:
        seen = [np.shape(results[port.name]) for results in self.alone]
        if len({len(shape) for shape in seen}) > 1:
            return _declared(port, self.inputs, stacked)
        rank = len(seen[0])
        declared = port.shape if port.shape and len(port.shape) == rank else (None,) * rank
        axis = _declared(port, self.inputs, stacked).batch_axis
        if together is not None and not port.ragged:
            pairs = enumerate(zip(seen[0], np.shape(together[port.name]), strict=False))
            axis = next((at for at, pair in pairs if pair == (1, 3)), None)
        if not port.ragged and axis is not None and (axis >= rank or seen[0][axis] != 1):
            axis = None
        kept = [at for at in range(rank) if port.ragged or at != axis]
        sizes = [[shape[at] for shape in seen] for at in kept]
        shape = [
            own[0] if set(own) == {declared[at]} else None
            for at, own in zip(kept, sizes, strict=True)
        ]
        varying = [at for at, own in enumerate(sizes) if len(set(own)) > 1]
        if port.ragged:
            return Output(port, (None, *shape[1:]), 0, 0)
        capacity = next((x.capacity for x in self.inputs if x.capacity), None)
        if capacity and len(padded_inputs(self.inputs)) > 1:  # It may have the steps of either.
            return Output(port, tuple(shape), axis)
        if not varying and len(sizes) > 1 and sizes[0][0] == capacity:
            return Output(port, (None, *shape[1:]), axis, 0, True)
        if len(varying) != 1:
            fixed = _fixed_steps(self.inputs)
            has_steps = not varying and len(sizes) > 1 and sizes[0][0] == fixed
            return Output(port, tuple(shape), axis, 0 if has_steps else None, has_steps)
        per_step = sizes[varying[0]] == self.lengths.tolist()
        return Output(port, tuple(shape), axis, varying[0], per_step)

    def _agrees(self, outputs: Sequence[Output], rows: list[int], pad: bool) -> bool:
        """Whether these rows give in one batch what they gave alone."""
        if pad and any(output.per_step and output.time_axis for output in outputs):
            return False
        try:
            batch, singles = self._batch(rows, pad), [self._batch([row]) for row in rows]
            results = self.runner.results(batch.feeds)
            for output in outputs:
                cuts = map(output.cut, (self.alone[row] for row in rows), singles)
                if not _close(output.cut(results, batch), Cells.join(list(cuts))):
                    return False
        except (Error, ValueError):
            return False
        return True


def _show_small_changes(outputs: Sequence[Output]) -> bool:
    """A label may hold on the made-up rows even though padding moves the scores behind it."""
    return all(output.dtype.kind == "f" for output in outputs)


def _close(got: Cells, expected: Cells) -> bool:
    """Floats are compared in units of the largest, since made-up rows may give tiny results."""
    ours, theirs = got.values, expected.values
    if theirs.dtype.kind == "f":
        sizes = np.abs(theirs, dtype=np.float64)
        unit = sizes[sizes < _LARGEST_UNIT].max(initial=np.finfo(np.float32).tiny)
        ours, theirs = ours / unit, theirs / unit
    return not compare("", [got.shapes, ours], [expected.shapes, theirs]).problem


def _fixed_steps(inputs: Sequence[Input]) -> int | None:
    """Of rows that come padded, to a model that fixes the steps."""
    leads = {x.lead for x in inputs if x.is_marker}
    return next((x.shape[0] for x in inputs if x.name in leads), None)


def _can_pad(inputs: Sequence[Input]) -> bool:
    """One mask or lengths, which we make, must cover every input with steps."""
    sequences = [x for x in inputs if x.has_steps]
    symbols = [x.time_symbol for x in sequences if x.kind == DATA]
    return (
        len(padded_inputs(inputs)) == 1
        and not any(x.marks_their_padding for x in inputs)
        and all(x.shape[0] is None for x in sequences)
        and (len(symbols) == 1 or (len(set(symbols)) == 1 and None not in symbols))
    )


def _declared(port: Port, inputs: Sequence[Input], stacked: bool) -> Output:
    """As far as the declared shape tells, for rows that run one by one."""
    if port.shape is None and not port.ragged:
        return Output(port, None, None)
    sizes = list(port.shape or (None,))
    batch = [(x.port.shape or (None,))[x.batch_axis or 0] for x in inputs if not x.port.ragged]
    axis = next((at for at, size in enumerate(sizes[:2]) if size and size in batch), None)
    if axis is None and sizes and (sizes[0] == 1 or any(x.port.ragged for x in inputs)):
        axis = 0 if sizes[0] == 1 or not isinstance(sizes[0], int) else None
    if not stacked:
        axis = None
    if axis is not None and not port.ragged:
        del sizes[axis]
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    time_axis = shape.index(None) if shape.count(None) == 1 or port.ragged else None
    return Output(port, shape, 0 if port.ragged else axis, time_axis)


def _rows_of(x: Input, lengths: np.ndarray, ample: int, rng: np.random.Generator) -> Cells:
    """A row for each length. Other sizes that the model leaves open are `ample`."""
    axes = flattened_axes(x.shape)
    sizes = [ample if size is None else size for size in x.shape]
    steps = x.capacity or int(lengths.max())
    if math.prod(sizes) // (ample if axes else 1) * (steps if axes else 1) > _MOST_NUMBERS:
        raise Error("too large to make up")
    shapes = np.tile(np.array(sizes[:axes], np.int64), (len(lengths), 1))
    if axes:
        shapes[:, x.shape.index(None)] = lengths
    values = fill(x, [shapes.prod(axis=1).sum(), *sizes[axes:]], rng)
    return Cells.of(values.astype(x.dtype), shapes)
