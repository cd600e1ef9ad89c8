"""Tables: tuples, and the two dynamic kinds, ragged batches and the slices of a tensor."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.site import MAX_ENTRIES, Site, Slices, shared
from onnxseq.graph import checks
from onnxseq.graph.building import dims, shaped, size
from onnxseq.nn.flow import Flow, Refusal, Table, Tree, table
from onnxseq.nn.scope import Scope
from onnxseq.ops import narrow_table


def entries(site: Site, x: Tree, expected: int | None = None) -> Table:
    """A table's entries one by one. A dynamic table gets the length that it has in the example."""
    if isinstance(x, Slices):
        x = _each_slice(site.scope, x)
    elif isinstance(x, Flow) and site.is_batch(x):
        x = _each_sequence(site.scope, x)
    if expected is not None and len(table(x)) != expected:
        raise Refusal(f"expected a table of {expected} entries, got {len(table(x))}")
    return table(x)


def tensors(site: Site, x: Tree, expected: int | None = None) -> list[Flow]:
    if not (found := [site.tensor(entry) for entry in entries(site, x, expected)]):
        raise Refusal("expected a table with at least one entry")
    return found


def entry(site: Site, x: Tree, index: int) -> Tree:
    if isinstance(x, Slices):
        return select(site, whole(x), x.axis, index)
    return site.use(nn.Select, index, on=x)


def select(site: Site, x: Flow, axis: int, index: int) -> Flow:
    site.across(x, axis)
    window = site.use(nn.Narrow, axis, index, on=x)
    if x.lengths is not None and axis == 0:
        return Flow(shaped(window.value, [*dims(x.lengths), *x.shape[1:]]), stacked=True)
    y = sizes.without_axis(site.op, window, axis)
    return y if y.rank else window


def whole(x: Flow) -> Flow:
    return x.holding(x.value)


def sliced(x: Flow, axis: int) -> Slices:
    return Slices(x.value, x.lengths, x.stacked, axis=axis)


def leading(site: Site, x: Slices) -> Flow:
    """The tensor whose first axis runs over the slices."""
    if x.lengths is not None and x.axis:
        raise Refusal("cannot put an axis in front of time inside VariableLength")
    return x.holding(sizes.moved(site.op, x.value, x.stacked + x.axis, x.stacked))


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


def index_of(site: Site, name: str) -> int:
    """An index that counts from 1, or from the end, as one that counts from 0."""
    if (index := site.module.integer(name)) == 0:
        raise Refusal(f"expected {name} to count from 1, or back from -1")
    return index - (index > 0)


@shared("SelectTable")
def select_table(site: Site, x: Tree) -> Tree:
    return entry(site, x, index_of(site, "index"))


def narrow_entries(site: Site, x: Tree) -> Tree:
    start, length = site.module.integer("offset", least=1) - 1, site.module.integer("length", 1)
    if isinstance(x, Slices):
        site.across(whole(x), x.axis)
        return sliced(site.use(nn.Narrow, x.axis, start, length, on=whole(x)), x.axis)
    return site.use(nn.NarrowTable, start, length, on=x)


@shared("SplitTable")
def split_table(site: Site, x: Tree) -> Tree:
    x, module = site.tensor(x), site.module
    axis = site.axis(x, module.integer("dimension"), module.integer("nInputDims", None))
    if module.flag("keepDim") or x.rank == 1:
        x = sizes.with_axis(site.op, x, axis + 1)
    return sliced(x, axis)


@shared("JoinTable")
def join_table(site: Site, x: Tree) -> Tree:
    dimension = site.module.integer("dimension")
    sample_rank = site.module.integer("nInputDims", None)
    if isinstance(x, Slices) and x.lengths is None:
        position = site.scope.axis(whole(x), x.axis)
        shape = [dim for axis, dim in enumerate(dims(x.value)) if axis != position]
        one = x.holding(ir.Value(shape=ir.Shape(shape)))
        target = x.stacked + site.axis(one, dimension, sample_rank)
        value = sizes.moved(site.op, x.value, position, target)
        return x.holding(sizes.merge(site.op, value, target, target + 2))
    if isinstance(x, Flow) and site.is_batch(x) and site.axis(x, dimension, sample_rank) == 0:
        site.scope.mixes_batch = True
        return Flow(x.value)
    return join(site, tensors(site, x), dimension, sample_rank)


def join(site: Site, parts: list[Flow], dimension: int, sample_rank: int | None = None) -> Flow:
    axis = site.axis(parts[0], dimension, sample_rank)
    site.across(parts[0], axis)
    return site.use(nn.Join, axis, on=tuple(parts))


@shared("FlattenTable")
def flatten_table(site: Site, x: Tree) -> Tree:
    parts = (flatten_table(site, e) if site.is_table(e) else (e,) for e in entries(site, x))
    return tuple(item for part in parts for item in table(part))
