"""Classes that move data without changing it."""

from __future__ import annotations

import math

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.layer import SavedLayer, Slices, shared
from onnxseq.convert.saved.tables import entries, index_of, select, sliced, whole
from onnxseq.graph import segments
from onnxseq.graph.building import TO_THE_END, dims, shaped
from onnxseq.nn.flow import Flow, Flows, Refusal

MAX_COPIES = 2**20


def narrow(layer: SavedLayer, x: Flows, start: int, length: int) -> Flow:
    x = layer.tensor(x)
    axis = layer.axis(x, layer.module.integer("dimension"))
    layer.across(x, axis)
    return layer.use(nn.Narrow, axis, start, length, on=x)


@shared.rule("Select")
def select_slice(layer: SavedLayer, x: Flows) -> Flows:
    x = layer.tensor(x)
    return select(
        layer, x, layer.axis(x, layer.module.integer("dimension")), index_of(layer, "index")
    )


@shared.rule("Replicate")
def replicate(layer: SavedLayer, x: Flows) -> Flows:
    module = layer.module
    count = module.integer("nfeatures", least=1, most=MAX_COPIES)
    axis, sample_rank = module.integer("dim", 1, least=1) - 1, module.integer("ndim", None)
    return layer.use(nn.Replicate, count, axis, sample_rank, on=layer.tensor(x))


@shared.rule("Reshape")
def reshape(layer: SavedLayer, x: Flows) -> Flows:
    x, target, module = layer.tensor(x), layer.module.integers("size"), layer.module
    if min(target) < 1 and target.count(-1) != 1:
        raise Refusal(f"expected positive sizes, got {target}")
    is_batch = module.flag("batchMode", True)
    if module.options.get("batchMode") is None and x.rank and x.lengths is None:
        total, first = (
            sizes.in_example(layer.scope, d) for d in (sizes.product(x.shape), x.shape[0])
        )
        is_batch = total != math.prod(target) or first == 1
        if total is None:  # Its elements cannot be counted, so see whether a row has enough.
            row = sizes.in_example(layer.scope, sizes.product(x.shape[1:]))
            is_batch = row is None or row >= math.prod(target)
    return sizes.reshaped(layer.scope, x, int(is_batch and x.rank > 0), target)


def reverse(layer: SavedLayer, x: Flows, dimension: int) -> Flows:
    """Reverses a table, or a tensor along a dimension."""
    if isinstance(x, Slices):
        return sliced(_reversed(layer, whole(x), x.axis), x.axis)
    if layer.is_table(x):
        return entries(layer, x)[::-1]
    x = layer.tensor(x)
    return _reversed(layer, x, layer.axis(x, dimension))


def _reversed(layer: SavedLayer, x: Flow, axis: int) -> Flow:
    op = layer.op
    position = layer.scope.axis(x, axis) if layer.build.mask_follows else layer.across(x, axis)
    if x.lengths is not None and axis == 0:
        lasts = op.Sub(op.CumSum(x.lengths, 0), 1)
        y = op.Gather(x.value, segments.runs(op, lasts, x.lengths, -1))
    else:
        y = op.Slice(x.value, [-1], [-TO_THE_END], [position], [-1])
    return x.holding(shaped(y, dims(x.value)))
