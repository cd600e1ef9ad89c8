"""The recurrent classes of Torch7's `rnn` and of torch-rnn."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.convert.saved import containers, sizes, tables
from onnxseq.convert.saved.arithmetic import masked, zero_rows
from onnxseq.convert.saved.layer import Rules, SavedLayer
from onnxseq.convert.saved.recurrent import Cell, cell
from onnxseq.graph import checks
from onnxseq.graph.building import INT64, dims, full, shaped, size, vector
from onnxseq.nn.flow import Flow, Flows, Refusal
from onnxseq.nn.sequences import Sequences

rules = Rules()

_GATES = {"LSTM": "ifoc", "GRU": "rzc", "RNN": "c"}


def _cell(layer: SavedLayer) -> Cell:
    """`weight` holds the input's rows and then the state's, with one block of columns a gate."""
    op = layer.op
    gates = next((g for kind, g in _GATES.items() if layer.module.kind.endswith(kind)), None)
    if gates is None:
        raise Refusal(f"expected StepLSTM or StepGRU in it, got {layer.module}")
    rows, columns = layer.shape("weight", 2)
    hidden = outputs = columns // len(gates)
    projection = None
    if "weightO" in layer.module.weights and len(gates) == 4:
        outputs = layer.shape("weightO", 2)[1]
        projection = sizes.moved(op, layer.weight("weightO", hidden, outputs), 0, 1)
    if columns % len(gates) or rows <= outputs:
        raise Refusal(f"its weight, {[rows, columns]}, does not divide into gates")
    weight = layer.weight("weight", rows, columns)
    W, R = (
        shaped(op.Transpose(op.Slice(weight, [start], [end], [0])), [columns, end - start])
        for start, end in ((0, rows - outputs), (rows - outputs, rows))
    )
    return cell(layer, gates, W, R, layer.weight("bias", columns), projection)


def _along_time(
    layer: SavedLayer, owner: SavedLayer, x: Flows, axes: int, lengths: ir.Value | None
) -> Flow:
    """Runs the cell of `owner`. The first `axes` axes of `x.value` hold the steps of sequences of
    `lengths`, or of one sequence for each row of a hidden axis. A batch may follow."""
    op, recurrence = layer.op, _cell(owner)
    x = layer.scope.features(layer.tensor(x), recurrence.inputs)
    if lengths is None:
        steps = size(op, x.value, axes - 1) if axes else vector(op, 1)
        lengths = shaped(op.Expand(steps, sizes.count(op, x.value, 0, max(axes - 1, 0))), [None])
    last = len(dims(x.value)) - 1
    # [time, batch, features] becomes [batch * time, features].
    grid = sizes.merge(op, sizes.merge(op, x.value, axes, last), 0, axes)
    if dims(grid)[1] == 1:
        lanes = grid
    else:
        lanes = sizes.moved(op, grid, 1, 0)
        lengths = shaped(op.Tile(lengths, size(op, lanes)), [None])
    rows = Flow(sizes.merge(op, lanes, 0, 2))
    if owner.module.flag("maskzero") and not owner.module.flag("v2"):
        gaps = zero_rows(layer, rows, 1)
        y = recurrence.run(layer, rows.value, _cut_at(layer, lengths, gaps))
        y = masked(layer, Flow(y), gaps).value
    else:
        y = recurrence.run(layer, rows.value, lengths)
    if lanes is not grid:
        y = sizes.moved(op, sizes.unmerge(op, y, lanes, 0, 2), 0, 1)
    width = recurrence.state_sizes[0]
    y = op.Reshape(y, vector(op, op.Shape(x.value, end=-1), width), allowzero=1)
    return x.holding(shaped(y, [*dims(x.value)[:-1], width]))


def _cut_at(layer: SavedLayer, lengths: ir.Value, gaps: ir.Value) -> ir.Value:
    """The lengths when a new sequence starts after each gap, since a gap resets the state."""
    op = layer.op
    after_gap = op.Concat([0], op.Cast(gaps, to=INT64), axis=0)
    ones = full(op, op.Shape(lengths), 1, INT64)
    ends = op.ScatterElements(after_gap, op.CumSum(lengths, 0), ones, reduction="max")
    ends = op.Squeeze(op.NonZero(ends), [0])
    return shaped(op.Sub(ends, op.Slice(op.Concat([0], ends, axis=0), [0], [-1])), [None])


@rules.rule("SeqLSTM", "SeqGRU")
def whole_sequence(layer: SavedLayer, x: Flows) -> Flows:
    x, op = layer.tensor(x), layer.op
    if x.rank != 3:
        raise Refusal(f"expected [time, batch, features], got an input of rank {x.rank}")
    if layer.build.packed and layer.build.mask_withheld and x.lengths is not None:
        layer.warn_of_leak("the MaskZero around it keeps the mask from it")
    swap = layer.module.flag("batchfirst") and x.lengths is None

    def swapped(flow: Flow) -> Flow:
        return flow.holding(sizes.moved(op, flow.value, flow.stacked, flow.stacked + swap))

    layer.scope.axis(x, int(swap))
    return swapped(_along_time(layer, layer, swapped(x), x.stacked + 1, x.lengths))


@rules.rule("RecLSTM", "RecGRU")
def step_by_step(layer: SavedLayer, x: Flows) -> Flows:
    """Outside a Sequencer, this is the first step."""
    x, steps = layer.tensor(x), layer.build.steps
    if x.rank not in (1, 2) or x.lengths is not None or (x.stacked and steps is None):
        raise Refusal("expected one step of a Sequencer, [batch, features]")
    if layer.build.packed and layer.build.mask_withheld:
        layer.warn_of_leak("the MaskZero around it keeps the mask from it")
    return _along_time(layer, layer.child(), x, int(x.stacked), steps if x.stacked else None)


@rules.rule("StepLSTM", "StepGRU")
def one_step(layer: SavedLayer, x: Flows) -> Flows:
    op, recurrence = layer.op, _cell(layer)
    x, *state = tables.tensors(layer, x, 1 + len(recurrence.state_sizes))
    x = layer.scope.features(x, recurrence.inputs)
    last = len(dims(x.value)) - 1
    rows = sizes.merge(op, x.value, 0, last)
    lengths = shaped(full(op, size(op, rows), 1, INT64), dims(rows)[:1])
    initial = _initial(layer, recurrence, state, x.value, last)
    _, *finals = recurrence.run(layer, rows, lengths, *initial, final=True)
    results = []
    for final, width in zip(finals, recurrence.state_sizes, strict=True):
        flat = shaped(op.Squeeze(final, [0]), [dims(rows)[0], width])
        result = x.holding(sizes.unmerge(op, flat, x.value, 0, last))
        if layer.module.flag("maskzero") and not layer.module.flag("v2"):
            result = masked(layer, result, zero_rows(layer, x, last))
        results.append(result)
    return tuple(results) if len(results) > 1 else results[0]


def _initial(
    layer: SavedLayer, cell: Cell, state: list[Flow], x: ir.Value, axes: int
) -> list[ir.Value]:
    """Given states, whose first `axes` axes are those of `x`, as the operators take them."""
    scope, op, expected, values = layer.scope, layer.op, "a state for each sequence", []
    for flow, width in zip(state, cell.state_sizes, strict=False):
        value = scope.features(flow, width).value
        if len(dims(value)) != axes + 1:
            raise Refusal(f"expected {expected}, got a tensor of rank {flow.rank}")
        for mine, theirs in zip(dims(value)[:axes], dims(x), strict=False):
            scope.link_sizes(mine, theirs)
        wrong = checks.differs(op, op.Shape(value, end=axes), op.Shape(x, end=axes))
        value = sizes.merge(
            op, checks.guard_tensor(op, value, wrong, scope.label, expected), 0, axes
        )
        values.append(sizes.with_axis(op, Flow(value), 0).value)
    return values


@rules.rule("LSTM", "VanillaRNN")
def batch_first(layer: SavedLayer, x: Flows) -> Flows:
    """torch-rnn's layers take `x`, `{h0, x}` or `{c0, h0, x}`."""
    recurrence = _cell(layer)
    x, *state = tables.tensors(layer, x)[::-1] if layer.is_table(x) else [layer.tensor(x)]
    if x.rank != 3 or len(state) > len(recurrence.state_sizes):
        raise Refusal("expected [batch, time, features], after the initial state if there is one")
    x = layer.scope.features(x, recurrence.inputs)
    batch = Sequences(layer.scope, x)
    initial = _initial(layer, recurrence, state, x.value, x.stacked + 1)
    return batch.like_input(recurrence.run(layer, batch.values, batch.lengths, *initial))


@rules.rule("LanguageModel")
def language_model(layer: SavedLayer, x: Flows) -> Flows:
    """It resizes its Views at each call, to make batch and time one axis and to part them again."""
    y, before = layer.tensor(x), None
    if y.rank != 2:
        raise Refusal(f"expected ids of shape [batch, time], got an input of rank {y.rank}")
    layer.child()
    for index, child in enumerate(layer.children):
        if child.module.kind != "View":
            y = layer.tensor(layer.run(index, y))
        elif before is None:
            y, before = sizes.rows(layer.scope, y, min(y.rank, 2)), y
        else:
            y, before = containers.from_rows(layer, y, before, 2), None
    return y
