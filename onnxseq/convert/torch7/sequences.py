"""Torch7's containers that run a layer on each sequence, each step or each entry."""

from __future__ import annotations

from collections.abc import Callable

from onnxseq import nn
from onnxseq.convert.saved import containers, shapes, sizes, tables
from onnxseq.convert.saved.arithmetic import masked, zero_rows
from onnxseq.convert.saved.examples import WantsBatch
from onnxseq.convert.saved.site import Rules, Site, Slices
from onnxseq.errors import InputError
from onnxseq.graph.building import dims, shaped, size, vector
from onnxseq.nn.flow import Flow, Refusal, Table, Tree, flows, map_flows
from onnxseq.ops import narrow_table
from onnxseq.ops.variable_length import Pool

_DECORATORS = ("Recursor", "BiSequencer", "SeqBLSTM", "SeqBGRU", "SeqBRNN")
rules = Rules(dict.fromkeys(_DECORATORS, containers.decorator))


@rules("VariableLength")
def variable_length(site: Site, x: Tree) -> Tree:
    """Torch7's module sees `[time, rows, ...]`. Here it sees each sample as the only row."""
    scope, op = site.scope, site.op
    if scope.inside or any(flow.stacked for flow in flows(x)):
        raise Refusal("cannot be nested in a layer that works on each sequence or step")
    if isinstance(x, tuple) and (place := site.build.input_tables.get(tuple(map(id, x)))):
        raise WantsBatch(place)
    if not site.is_table(x):
        raise Refusal("expected a list of sequences, each [steps, ...], got one tensor")
    batch = _as_batch(site, x)
    y = _on_each_sequence(site, sizes.with_axis(op, batch, 1), packed=True)
    if not isinstance(y, Flow) or isinstance(y, Slices) or y.lengths is None or y.shape[1:2] != [1]:
        raise Refusal("expected its layer to return one tensor, [time, batch, ...]")
    y = sizes.without_axis(op, y, 1)
    if site.module.flag("lastOnly"):
        return Flow(scope.emit(Pool("last"), y.value, y.lengths))
    if isinstance(x, Flow):
        return y
    windows = (scope.emit(narrow_table.NarrowTable(i), y.value, y.lengths) for i in range(len(x)))
    return tuple(Flow(value) for value, _ in windows)


def _as_batch(site: Site, x: Tree) -> Flow:
    if isinstance(x, Slices):
        return as_ragged(site, x)
    if isinstance(x, Flow):
        return x
    samples = tables.tensors(site, x)
    values = tables.join(site, samples, 1).value
    lengths = vector(site.op, *(size(site.op, sample.value) for sample in samples))
    return Flow(values, shaped(lengths, [len(samples)]))


def as_ragged(site: Site, x: Slices) -> Flow:
    op, value = site.op, tables.leading(site, x).value
    lengths = shaped(op.Expand(size(op, value, 1), size(op, value)), dims(value)[:1])
    return Flow(sizes.merge(op, value, 0, 2), lengths)


def _on_each_sequence(site: Site, x: Flow, packed: bool) -> Tree:
    site.scope.inside = True
    try:
        with site.setting(packed=packed):
            return site.run(0, x)
    finally:
        site.scope.inside = False


@rules("MapTable")
def map_table(site: Site, x: Tree) -> Tree:
    """A dynamic table stays so if the layer can take all of its entries at once."""
    if isinstance(x, Flow) and site.is_table(x) and len(site.children) == 1:
        try:
            if isinstance(x, Slices):
                y = _on_each_step(site, tables.leading(site, x), keep_order=False)
                if not site.is_table(y):
                    return tables.sliced(site.tensor(y), 0)
            elif type(y := _on_each_sequence(site, x, packed=False)) is Flow:
                return y if y.lengths is not None else Slices(y.value)
        except InputError:
            pass  # If the fault is the model's, it comes up again below.
    own = len(site.children)
    return tuple(site.run(i if i < own else 0, e) for i, e in enumerate(tables.entries(site, x)))


@rules("Sequencer")
def sequencer(site: Site, x: Tree) -> Tree:
    if not site.is_table(x):
        return site.tensor(_on_each_step(site, site.tensor(x)))
    if not any(module.kind in ("RecLSTM", "RecGRU") for _, module in site.module.walk()):
        return map_table(site, x)
    if isinstance(x, Slices):
        y = _on_each_step(site, tables.leading(site, x))
        if not site.is_table(y):
            return tables.sliced(site.tensor(y), 0)
    if not (steps := tables.entries(site, x)):
        return ()
    y = _on_each_step(site, _stack(site, steps))
    return tuple(_step(site, y, index) for index in range(len(steps)))


def _stack(site: Site, steps: Table) -> Tree:
    if site.is_table(steps[0]):
        width = len(tables.entries(site, steps[0]))
        columns = zip(*(tables.entries(site, step, width) for step in steps), strict=True)
        return tuple(_stack(site, column) for column in columns)
    parts = [site.tensor(step) for step in steps]
    if any(part.lengths is not None for part in parts):
        raise Refusal("cannot step through a table of sequences inside VariableLength")
    return site.use(nn.Join, 0, on=tuple(sizes.with_axis(site.op, part, 0) for part in parts))


def _step(site: Site, y: Tree, index: int) -> Tree:
    def take(x: Flow) -> Flow:
        known = [*dims(x.value)[: x.stacked], *x.shape[1:]]
        return x.holding(shaped(site.op.Gather(x.value, index, axis=int(x.stacked)), known))

    return map_flows(take, y)


def _on_each_step(site: Site, x: Tree, keep_order: bool = True) -> Tree:
    """Hides the first axis from the child. Recurrent cells in it find the sequences in `steps`."""
    op, first = site.op, next(flows(x), None)
    if first is None or any(flow.rank < 2 for flow in flows(x)):
        raise Refusal("expected steps that are tensors")
    lengths, axes = first.lengths, 1 + first.stacked
    if lengths is None:
        site.scope.axis(first, 0)
        steps, count = size(op, first.value, axes - 1), sizes.count(op, first.value, 0, axes - 1)
        lengths = shaped(op.Expand(steps, count), [None])
    hidden = map_flows(lambda f: Flow(sizes.merge(op, f.value, 0, axes), stacked=True), x)
    with site.setting(steps=lengths if keep_order else None):
        y = site.run(0, hidden)
    return settled(
        site, y, lambda f: first.holding(sizes.unmerge(op, f.value, first.value, 0, axes))
    )


def settled(site: Site, y: Tree, finish: Callable[[Flow], Flow]) -> Tree:
    if not site.is_table(y):
        return finish(site.tensor(y))
    return tuple(settled(site, entry, finish) for entry in tables.entries(site, y))


@rules("MaskZero")
def mask_zero(site: Site, x: Tree) -> Tree:
    """Only the first version finds its own mask. The second is given one, which we never are."""
    module, mask = site.module, None
    if not module.flag("v2") and (first := next(flows(x), None)) is not None:
        sample_rank = module.integer("nInputDim", first.rank - 1, 0, first.rank)
        mask = zero_rows(site, site.tensor(first), first.stacked + first.rank - sample_rank)
    with site.setting(mask_withheld=True):
        y = site.run(0, x)
    if mask is None or not module.flag("maskoutput", True):
        return y
    return settled(site, y, lambda flow: masked(site, flow, mask))


@rules("ReverseUnreverse")
def reverse_unreverse(site: Site, x: Tree) -> Tree:
    with site.setting(mask_follows=True):
        return site.run(0, x)


@rules("ReverseSequence", "SeqReverseSequence")
def reverse_sequence(site: Site, x: Tree) -> Tree:
    return shapes.reverse(site, x, site.module.integer("dim", 1))
