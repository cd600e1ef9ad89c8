"""Recognises rotary positions by what becomes of each entry of a head, however they are spelled."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import fixed
from onnxseq.fusing.rows import Rows
from onnxseq.graph.building import FLOAT, INT64, Op, constant, typed
from onnxseq.graph.emit import emit
from onnxseq.model.editor import name_after
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands
from onnxseq.ops.attention import Rotary

_CUTS = ("Slice", "Split", "Gather")
_MOST_VALUES, _LARGEST_HEAD = 32, 1024


class Term(NamedTuple):
    """An entry of the head times a sign and, if it has one, a column of a table."""

    entry: int
    sign: int = 1
    table: ir.Value | None = None
    column: int = 0


Sum = frozenset[Term]


class Table(NamedTuple):
    value: ir.Value
    columns: tuple[int, ...]
    signs: tuple[int, ...]


class Rotation(NamedTuple):
    x: ir.Value
    y: ir.Value
    interleaved: bool
    tables: tuple[Table, Table]


def rotations(rows: Rows) -> Iterator[Rotation]:
    """Of `[..., heads, head size]`, by tables that all heads share."""
    taken: set[ir.Value] = set()
    for x in (y for node in rows.graph for y in node.outputs if rows.holds(y) and y not in taken):
        has_heads = len(rows.leading(x)) > 1 and fixed(rows.leading(x)[-1])
        readers = [reader for view in (x, *_views(x, rows)) for reader in rows.readers(view)]
        if (
            has_heads
            and 1 < rows.width(x) <= _LARGEST_HEAD
            and any(kind(n) in _CUTS for n in readers)
        ):
            values = _Entries(x, rows).values
            found = (
                _rotation(x, y, sums)
                for y, sums in reversed(values.items())
                if sums.shape == values[x].shape
            )
            if rotation := next(filter(None, found), None):
                taken.update(values)
                yield rotation


def emit_rotations(op: Op, found: Sequence[Rotation], rows: Rows) -> None:
    facts = rows.facts

    def flat(value: ir.Value, *sizes: int) -> ir.Value:
        y = op.Reshape(facts.current(value), [-1, *sizes])
        return typed(y, FLOAT, None, *sizes)

    @functools.cache
    def built(table: Table, leading: int) -> ir.Value:
        y = flat(table.value, width := int(np.prod(facts.dims(table.value)[leading:])))
        if table.columns != tuple(range(width)):
            y = op.Gather(y, constant(op, table.columns, INT64), axis=1)
        y = y if set(table.signs) == {1} else op.Mul(y, constant(op, table.signs, FLOAT))
        return typed(y, FLOAT, None, len(table.columns))

    for x, y, interleaved, tables in found:
        heads = flat(x, int(rows.leading(x)[-1]), rows.width(x))
        turned = emit(
            op, Rotary(interleaved), heads, *(built(t, len(rows.leading(x))) for t in tables)
        )
        name_after(turned, y.producer())
        facts.replace(op, y, op.Reshape(turned, op.Shape(facts.current(x)), allowzero=1))


def _views(x: ir.Value, rows: Rows) -> Iterator[ir.Value]:
    return (node.outputs[0] for node in rows.readers(x) if kind(node) in (*RESHAPES, "Cast"))


def _rotation(x: ir.Value, y: ir.Value, sums: np.ndarray) -> Rotation | None:
    size = sum(len(own) == 2 for own in sums)
    rest = list(sums[size:])
    if not size or size % 2 or rest != [{Term(entry)} for entry in range(size, len(sums))]:
        return None
    by_entry = [{term.entry: term for term in own} for own in sums[:size]]
    for interleaved in (False, True):
        partners = [i ^ 1 if interleaved else (i + size // 2) % size for i in range(size)]
        if all(set(own) == {i, partners[i]} for i, own in enumerate(by_entry)):
            sides = (range(size), partners)
            first, second = (
                _table([own[i] for own, i in zip(by_entry, side, strict=True)]) for side in sides
            )
            return Rotation(x, y, interleaved, (first, second)) if first and second else None
    return None


def _table(terms: Sequence[Term]) -> Table | None:
    _, signs, tables, columns = zip(*terms, strict=True)
    return Table(tables[0], columns, signs) if tables[0] and len(set(tables)) == 1 else None


class _Entries:
    """The values near `x` whose axes after the heads hold sums of its entries."""

    def __init__(self, x: ir.Value, rows: Rows) -> None:
        self.rows, self.facts, self.leading = rows, rows.facts, rows.leading(x)
        self.values = {x: _array([frozenset([Term(i)]) for i in range(rows.width(x))])}
        pending = [x]
        while pending and len(self.values) < _MOST_VALUES:
            for node in rows.readers(pending.pop(0)):
                shapes = [self._trailing(y, self.leading) for y in node.outputs]
                if (
                    node.outputs[0] not in self.values
                    and None not in shapes
                    and node.graph is rows.graph
                ):
                    results = self._results(node, shapes)
                    if [result.shape for result in results] == shapes:
                        self.values.update(zip(node.outputs, results, strict=True))
                        pending += node.outputs

    def _trailing(self, value: ir.Value, leading: Sequence[object]) -> Any:
        if not self.rows.holds(value) or self.facts.dims(value)[: len(leading)] != leading:
            return None
        sizes = tuple(fixed(size) or 0 for size in self.facts.dims(value)[len(leading) :])
        return sizes if all(sizes) and np.prod(sizes) <= 2 * _LARGEST_HEAD else None

    def _results(self, node: ir.Node, shapes: Sequence[Any]) -> list[np.ndarray]:
        name, given = kind(node), [self.values.get(x) for x in node.inputs if x is not None]
        x, known = given[0], [own for own in given if own is not None]
        if name == "Mul" and len(known) == 1:
            return self._scaled(known[0], operands(node, 2)[x is not None])
        if name in ("Add", "Sub") and len(known) == 2 and known[0].shape == known[1].shape:
            second = _each(_negated, known[1]) if name == "Sub" else known[1]
            sums = _each(_added, known[0], second)
            return [] if None in sums.ravel().tolist() else [sums]
        if x is None:
            return []
        if name in (*RESHAPES, "Cast", "Neg"):
            return [_each(_negated, x) if name == "Neg" else x.reshape(shapes[0])]
        axis = self._axis(attribute(node, "axis", 0), x)
        if name == "Concat" and len(known) == len(given) and axis >= 0:
            return [np.concatenate(known, axis)]
        if name == "Split" and axis >= 0:
            return np.split(x, np.cumsum([shape[axis] for shape in shapes[:-1]]), axis)
        settings: list[Any] = [y and self.facts.constant(y) for y in operands(node, 5)[1:]]
        if sum(own is not None for own in settings) < len(given) - 1:
            return []
        if name == "Gather" and axis >= 0:
            return [x.take(settings[0], axis)] if x.ndim + settings[0].ndim > 1 else []
        return self._sliced(x, *settings) if name == "Slice" and settings[2] is not None else []

    def _axis(self, axis: int, x: np.ndarray) -> int:
        """Negative for one of the leading axes."""
        return axis % (len(self.leading) + x.ndim) - len(self.leading)

    def _sliced(
        self, x: np.ndarray, starts: Any, ends: Any, axes: Any, steps: Any
    ) -> list[np.ndarray]:
        for i, axis in enumerate(self._axis(own, x) for own in axes.tolist()):
            if axis < 0:
                return []
            step = 1 if steps is None else int(steps[i])
            x = x.take(range(x.shape[axis])[int(starts[i]) : int(ends[i]) : step], axis)
        return [x]

    def _scaled(self, x: np.ndarray, table: ir.Value) -> list[np.ndarray]:
        shape = self._trailing(table, [*self.leading[:-1], 1])
        if shape is None or len(shape) != x.ndim or any(t.table for own in x.flat for t in own):
            return []

        def times(own: Sum, column: int) -> Sum:
            return frozenset(term._replace(table=table, column=column) for term in own)

        return [_each(times, x, np.arange(np.prod(shape)).reshape(shape))]


def _array(sums: Sequence[Sum]) -> np.ndarray:
    return np.fromiter(sums, object, len(sums))


def _each(function: Any, *arrays: np.ndarray) -> np.ndarray:
    alike = np.broadcast_arrays(*arrays)
    return _array(list(map(function, *(x.ravel().tolist() for x in alike)))).reshape(alike[0].shape)


def _negated(own: Sum) -> Sum:
    return frozenset(term._replace(sign=-term.sign) for term in own)


def _added(a: Sum, b: Sum) -> Sum | None:
    return a | b if a.isdisjoint(b) else None
