"""Tables: tuples, and the two dynamic kinds, ragged batches and the slices of a tensor."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.layer import MAX_ENTRIES, SavedLayer, Slices, shared
from onnxseq.graph import checks
from onnxseq.graph.building import dims, shaped, size
from onnxseq.nn.flow import Flow, Flows, Refusal, Table, table
from onnxseq.nn.scope import Scope
from onnxseq.ops import narrow_table


def entries(layer: SavedLayer, x: Flows, expected: int | None = None) -> Table:
    """A table's entries one by one. A dynamic table gets the length that it has in the example."""
    if isinstance(x, Slices):
        x = _each_slice(layer.scope, x)
    elif isinstance(x, Flow) and layer.is_batch(x):
        x = _each_sequence(layer.scope, x)
    if expected is not None and len(table(x)) != expected:
        raise Refusal(f"expected a table of {expected} entries, got {len(table(x))}")
    return table(x)


def tensors(layer: SavedLayer, x: Flows, expected: int | None = None) -> list[Flow]:
    if not (found := [layer.tensor(entry) for entry in entries(layer, x, expected)]):
        raise Refusal("expected a table with at least one entry")
    return found


def entry(layer: SavedLayer, x: Flows, index: int) -> Flows:
    if isinstance(x, Slices):
        return select(layer, whole(x), x.axis, index)
    return layer.use(nn.Select, index, on=x)


def select(layer: SavedLayer, x: Flow, axis: int, index: int) -> Flow:
    layer.across(x, axis)
    window = layer.use(nn.Narrow, axis, index, on=x)
    if x.lengths is not None and axis == 0:
        return Flow(shaped(window.value, [*dims(x.lengths), *x.shape[1:]]), stacked=True)
    y = sizes.without_axis(layer.op, window, axis)
    return y if y.rank else window


def whole(x: Flow) -> Flow:
    return x.holding(x.value)


def sliced(x: Flow, axis: int) -> Slices:
    return Slices(x.value, x.lengths, x.stacked, axis=axis)


def leading(layer: SavedLayer, x: Slices) -> Flow:
    """The tensor whose first axis runs over the slices."""
    if x.lengths is not None and x.axis:
        raise Refusal("cannot put an axis in front of time inside VariableLength")
    return x.holding(sizes.moved(layer.op, x.value, x.stacked + x.axis, x.stacked))


def _each_slice(scope: Scope, x: Slices) -> Table:
    if x.lengths is not None and x.axis == 0:
        raise Refusal("cannot take the steps one by one inside VariableLength")
    op, position, value = scope.op, scope.axis(whole(x), x.axis), x.value
    length = _length(scope, x.shape[x.axis])
    if not isinstance(x.shape[x.axis], int):
        wrong = op.Not(op.Equal(size(op, value, position), length))
        value = checks.guard_tensor(op, value, wrong, scope.label, f"a table of {length} entries")
    known = [dim for axis, dim in enumerate(dims(value)) if axis != position]
    return tuple(
        x.holding(shaped(op.Gather(value, i, axis=position), known)) for i in range(length)
    )


def _each_sequence(scope: Scope, x: Flow) -> Table:
    assert x.lengths is not None
    op, length = scope.op, _length(scope, dims(x.lengths)[0])
    scope.mixes_batch = True
    wrong = op.Not(op.Equal(size(op, x.lengths), length))
    lengths = checks.guard(op, x.lengths, wrong, scope.label, f"a batch of {length} sequences")
    windows = (scope.emit(narrow_table.NarrowTable(i), x.value, lengths) for i in range(length))
    return tuple(Flow(value) for value, _ in windows)


def _length(scope: Scope, dim: sizes.Dim) -> int:
    sizes.fix(scope, dim)
    length = sizes.in_example(scope, dim)
    if length is None or length > MAX_ENTRIES:
        raise Refusal(f"expected a table of known length, with {MAX_ENTRIES:,} entries at most")
    for symbol in sizes.symbols(dim) & scope.batch_sizes:
        scope.ample_sizes[symbol] = scope.example_sizes[symbol]
    return length


def index_of(layer: SavedLayer, name: str) -> int:
    """An index that counts from 1, or from the end, as one that counts from 0."""
    if (index := layer.module.integer(name)) == 0:
        raise Refusal(f"expected {name} to count from 1, or back from -1")
    return index - (index > 0)


@shared.rule("SelectTable")
def select_table(layer: SavedLayer, x: Flows) -> Flows:
    return entry(layer, x, index_of(layer, "index"))


def narrow_entries(layer: SavedLayer, x: Flows) -> Flows:
    start, length = layer.module.integer("offset", least=1) - 1, layer.module.integer("length", 1)
    if isinstance(x, Slices):
        layer.across(whole(x), x.axis)
        return sliced(layer.use(nn.Narrow, x.axis, start, length, on=whole(x)), x.axis)
    return layer.use(nn.NarrowTable, start, length, on=x)


@shared.rule("SplitTable")
def split_table(layer: SavedLayer, x: Flows) -> Flows:
    x, module = layer.tensor(x), layer.module
    axis = layer.axis(x, module.integer("dimension"), module.integer("nInputDims", None))
    if module.flag("keepDim") or x.rank == 1:
        x = sizes.with_axis(layer.op, x, axis + 1)
    return sliced(x, axis)


@shared.rule("JoinTable")
def join_table(layer: SavedLayer, x: Flows) -> Flows:
    dimension = layer.module.integer("dimension")
    sample_rank = layer.module.integer("nInputDims", None)
    if isinstance(x, Slices) and x.lengths is None:
        position = layer.scope.axis(whole(x), x.axis)
        shape = [dim for axis, dim in enumerate(dims(x.value)) if axis != position]
        one = x.holding(ir.Value(shape=ir.Shape(shape)))
        target = x.stacked + layer.axis(one, dimension, sample_rank)
        value = sizes.moved(layer.op, x.value, position, target)
        return x.holding(sizes.merge(layer.op, value, target, target + 2))
    if isinstance(x, Flow) and layer.is_batch(x) and layer.axis(x, dimension, sample_rank) == 0:
        layer.scope.mixes_batch = True
        return Flow(x.value)
    return join(layer, tensors(layer, x), dimension, sample_rank)


def join(
    layer: SavedLayer, parts: list[Flow], dimension: int, sample_rank: int | None = None
) -> Flow:
    axis = layer.axis(parts[0], dimension, sample_rank)
    layer.across(parts[0], axis)
    return layer.use(nn.Join, axis, on=tuple(parts))


@shared.rule("FlattenTable")
def flatten_table(layer: SavedLayer, x: Flows) -> Flows:
    parts = (flatten_table(layer, e) if layer.is_table(e) else (e,) for e in entries(layer, x))
    return tuple(item for part in parts for item in table(part))
