"""Torch7's containers that run a layer on each sequence, each step or each entry."""

from __future__ import annotations

from collections.abc import Callable

from onnxseq import nn
from onnxseq.convert.saved import containers, shapes, sizes, tables
from onnxseq.convert.saved.arithmetic import masked, zero_rows
from onnxseq.convert.saved.examples import WantsBatch
from onnxseq.convert.saved.layer import Rules, SavedLayer, Slices
from onnxseq.errors import InputError
from onnxseq.graph.building import dims, shaped, size, vector
from onnxseq.nn.flow import Flow, Flows, Refusal, Table, flows, map_flows
from onnxseq.ops import narrow_table
from onnxseq.ops.variable_length import Pool

_DECORATORS = ("Recursor", "BiSequencer", "SeqBLSTM", "SeqBGRU", "SeqBRNN")
rules = Rules(dict.fromkeys(_DECORATORS, containers.decorator))


@rules.rule("VariableLength")
def variable_length(layer: SavedLayer, x: Flows) -> Flows:
    """Torch7's module sees `[time, rows, ...]`. Here it sees each sample as the only row."""
    scope, op = layer.scope, layer.op
    if scope.inside or any(flow.stacked for flow in flows(x)):
        raise Refusal("cannot be nested in a layer that works on each sequence or step")
    if isinstance(x, tuple) and (place := layer.build.input_tables.get(tuple(map(id, x)))):
        raise WantsBatch(place)
    if not layer.is_table(x):
        raise Refusal("expected a list of sequences, each [steps, ...], got one tensor")
    batch = _as_batch(layer, x)
    y = _on_each_sequence(layer, sizes.with_axis(op, batch, 1), packed=True)
    if not isinstance(y, Flow) or isinstance(y, Slices) or y.lengths is None or y.shape[1:2] != [1]:
        raise Refusal("expected its layer to return one tensor, [time, batch, ...]")
    y = sizes.without_axis(op, y, 1)
    if layer.module.flag("lastOnly"):
        return Flow(scope.emit(Pool("last"), y.value, y.lengths))
    if isinstance(x, Flow):
        return y
    windows = (scope.emit(narrow_table.NarrowTable(i), y.value, y.lengths) for i in range(len(x)))
    return tuple(Flow(value) for value, _ in windows)


def _as_batch(layer: SavedLayer, x: Flows) -> Flow:
    if isinstance(x, Slices):
        return as_ragged(layer, x)
    if isinstance(x, Flow):
        return x
    samples = tables.tensors(layer, x)
    values = tables.join(layer, samples, 1).value
    lengths = vector(layer.op, *(size(layer.op, sample.value) for sample in samples))
    return Flow(values, shaped(lengths, [len(samples)]))


def as_ragged(layer: SavedLayer, x: Slices) -> Flow:
    op, value = layer.op, tables.leading(layer, x).value
    lengths = shaped(op.Expand(size(op, value, 1), size(op, value)), dims(value)[:1])
    return Flow(sizes.merge(op, value, 0, 2), lengths)


def _on_each_sequence(layer: SavedLayer, x: Flow, packed: bool) -> Flows:
    layer.scope.inside = True
    try:
        with layer.setting(packed=packed):
            return layer.run(0, x)
    finally:
        layer.scope.inside = False


@rules.rule("MapTable")
def map_table(layer: SavedLayer, x: Flows) -> Flows:
    """A dynamic table stays so if the layer can take all of its entries at once."""
    if isinstance(x, Flow) and layer.is_table(x) and len(layer.children) == 1:
        try:
            if isinstance(x, Slices):
                y = _on_each_step(layer, tables.leading(layer, x), keep_order=False)
                if not layer.is_table(y):
                    return tables.sliced(layer.tensor(y), 0)
            elif type(y := _on_each_sequence(layer, x, packed=False)) is Flow:
                return y if y.lengths is not None else Slices(y.value)
        except InputError:
            pass  # If the fault is the model's, it comes up again below.
    own = len(layer.children)
    return tuple(layer.run(i if i < own else 0, e) for i, e in enumerate(tables.entries(layer, x)))


@rules.rule("Sequencer")
def sequencer(layer: SavedLayer, x: Flows) -> Flows:
    if not layer.is_table(x):
        return layer.tensor(_on_each_step(layer, layer.tensor(x)))
    if not any(module.kind in ("RecLSTM", "RecGRU") for _, module in layer.module.walk()):
        return map_table(layer, x)
    if isinstance(x, Slices):
        y = _on_each_step(layer, tables.leading(layer, x))
        if not layer.is_table(y):
            return tables.sliced(layer.tensor(y), 0)
    if not (steps := tables.entries(layer, x)):
        return ()
    y = _on_each_step(layer, _stack(layer, steps))
    return tuple(_step(layer, y, index) for index in range(len(steps)))


def _stack(layer: SavedLayer, steps: Table) -> Flows:
    if layer.is_table(steps[0]):
        width = len(tables.entries(layer, steps[0]))
        columns = zip(*(tables.entries(layer, step, width) for step in steps), strict=True)
        return tuple(_stack(layer, column) for column in columns)
    parts = [layer.tensor(step) for step in steps]
    if any(part.lengths is not None for part in parts):
        raise Refusal("cannot step through a table of sequences inside VariableLength")
    return layer.use(nn.Join, 0, on=tuple(sizes.with_axis(layer.op, part, 0) for part in parts))


def _step(layer: SavedLayer, y: Flows, index: int) -> Flows:
    def take(x: Flow) -> Flow:
        known = [*dims(x.value)[: x.stacked], *x.shape[1:]]
        return x.holding(shaped(layer.op.Gather(x.value, index, axis=int(x.stacked)), known))

    return map_flows(take, y)


def _on_each_step(layer: SavedLayer, x: Flows, keep_order: bool = True) -> Flows:
    """Hides the first axis from the child. Recurrent cells in it find the sequences in `steps`."""
    op, first = layer.op, next(flows(x), None)
    if first is None or any(flow.rank < 2 for flow in flows(x)):
        raise Refusal("expected steps that are tensors")
    lengths, axes = first.lengths, 1 + first.stacked
    if lengths is None:
        layer.scope.axis(first, 0)
        steps, count = size(op, first.value, axes - 1), sizes.count(op, first.value, 0, axes - 1)
        lengths = shaped(op.Expand(steps, count), [None])
    hidden = map_flows(lambda f: Flow(sizes.merge(op, f.value, 0, axes), stacked=True), x)
    with layer.setting(steps=lengths if keep_order else None):
        y = layer.run(0, hidden)
    return settled(
        layer, y, lambda f: first.holding(sizes.unmerge(op, f.value, first.value, 0, axes))
    )


def settled(layer: SavedLayer, y: Flows, finish: Callable[[Flow], Flow]) -> Flows:
    if not layer.is_table(y):
        return finish(layer.tensor(y))
    return tuple(settled(layer, entry, finish) for entry in tables.entries(layer, y))


@rules.rule("MaskZero")
def mask_zero(layer: SavedLayer, x: Flows) -> Flows:
    """Only the first version finds its own mask. The second is given one, which we never are."""
    module, mask = layer.module, None
    if not module.flag("v2") and (first := next(flows(x), None)) is not None:
        sample_rank = module.integer("nInputDim", first.rank - 1, 0, first.rank)
        mask = zero_rows(layer, layer.tensor(first), first.stacked + first.rank - sample_rank)
    with layer.setting(mask_withheld=True):
        y = layer.run(0, x)
    if mask is None or not module.flag("maskoutput", True):
        return y
    return settled(layer, y, lambda flow: masked(layer, flow, mask))


@rules.rule("ReverseUnreverse")
def reverse_unreverse(layer: SavedLayer, x: Flows) -> Flows:
    with layer.setting(mask_follows=True):
        return layer.run(0, x)


@rules.rule("ReverseSequence", "SeqReverseSequence")
def reverse_sequence(layer: SavedLayer, x: Flows) -> Flows:
    return shapes.reverse(layer, x, layer.module.integer("dim", 1))
