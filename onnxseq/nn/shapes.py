"""Layers that move data along an axis."""

from __future__ import annotations

import dataclasses

from onnxseq.graph.building import dims, shaped
from onnxseq.nn.flow import Flow, Flows, Refusal, one_tensor, table
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.ops import narrow, padding_reshape, replicate


class Narrow(Layer):
    """A window on one axis. `length` -1 runs to the end, and -2 stops one short."""

    def __init__(self, axis: int, start: int, length: int = 1) -> None:
        super().__init__(axis, start, length)
        self._operator = narrow.Narrow(axis, start, length)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = one_tensor(x)
        axis = scope.axis(x, self._operator.axis)
        operator = self._operator
        if x.stacked and operator.axis >= 0:
            operator = dataclasses.replace(operator, axis=axis)
        if x.lengths is not None and axis == 0:
            scope.needs_steps(operator.needed)
            return Flow(*scope.emit(operator, x.value, x.lengths))
        scope.needs(dims(x.value)[axis], operator.needed)
        return x.holding(scope.emit(operator, x.value))


class Replicate(Layer):
    """Inserts an axis of `count` copies.

    An input of higher rank than `sample_rank` is a batch, and the axis moves right by one. With
    `count=None` it takes a table `(value, sequence)` inside VariableLength, and gives one copy of
    the value for each step of the sequence.
    """

    def __init__(self, count: int | None, axis: int = 0, sample_rank: int | None = None) -> None:
        super().__init__(count, axis=(axis, 0), sample_rank=(sample_rank, None))
        self._operator = replicate.Replicate(count, axis, sample_rank)
        self._operator.expect(count is not None or axis == 0, "axis 0 when there is no count")

    def _build(self, scope: Scope, x: Flows) -> Flows:
        if self._operator.count is None:
            return self._per_step(scope, x)
        x = one_tensor(x)
        operator, axis = self._operator, self._operator.new_axis(x.rank)
        if x.lengths is not None:
            _expect_time_stays_first(scope, axis)
        if x.stacked:
            operator = replicate.Replicate(operator.count, axis + 1)
        copies = scope.emit(operator, x.value)
        single = scope.emit(dataclasses.replace(operator, count=1), x.value)
        return Flow(copies, x.lengths, x.stacked, compact=single)

    def _per_step(self, scope: Scope, x: Flows) -> Flow:
        entries = [one_tensor(entry) for entry in table(x)]
        if len(entries) != 2 or not entries[0].stacked or entries[1].lengths is None:
            raise Refusal("expected a table (value per sequence, sequence) inside VariableLength")
        value, steps = entries
        copies = scope.emit(self._operator, value.value, steps.lengths)
        return steps.holding(shaped(copies, [dims(steps.value)[0], *value.shape]))


class PaddingReshape(Layer):
    """Prepends an axis of 1. As in Torch7, it accepts sizes and a batch flag and ignores them."""

    def __init__(self, *sizes: object, batch_mode: bool | None = None) -> None:
        super().__init__()

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = one_tensor(x)
        if x.lengths is not None:
            _expect_time_stays_first(scope, 0)
        operator = replicate.Replicate(1, 1) if x.stacked else padding_reshape.PaddingReshape()
        return x.holding(scope.emit(operator, x.value))


def _expect_time_stays_first(scope: Scope, new_axis: int) -> None:
    if not scope.inside:
        raise Refusal("got a ragged batch: wrap the layer in VariableLength")
    if new_axis == 0:
        raise Refusal("cannot put an axis in front of time, which is axis 0 inside VariableLength")
