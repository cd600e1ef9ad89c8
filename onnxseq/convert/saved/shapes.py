"""Classes that move data without changing it."""

from __future__ import annotations

import math

from onnxseq import nn
from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.site import Site, Slices, shared
from onnxseq.convert.saved.tables import entries, index_of, select, sliced, whole
from onnxseq.graph import segments
from onnxseq.graph.building import TO_THE_END, dims, shaped
from onnxseq.nn.flow import Flow, Refusal, Tree

MAX_COPIES = 2**20


def narrow(site: Site, x: Tree, start: int, length: int) -> Flow:
    x = site.tensor(x)
    axis = site.axis(x, site.module.integer("dimension"))
    site.across(x, axis)
    return site.use(nn.Narrow, axis, start, length, on=x)


@shared("Select")
def select_slice(site: Site, x: Tree) -> Tree:
    x = site.tensor(x)
    return select(site, x, site.axis(x, site.module.integer("dimension")), index_of(site, "index"))


@shared("Replicate")
def replicate(site: Site, x: Tree) -> Tree:
    module = site.module
    count = module.integer("nfeatures", least=1, most=MAX_COPIES)
    axis, sample_rank = module.integer("dim", 1, least=1) - 1, module.integer("ndim", None)
    return site.use(nn.Replicate, count, axis, sample_rank, on=site.tensor(x))


@shared("Reshape")
def reshape(site: Site, x: Tree) -> Tree:
    x, target, module = site.tensor(x), site.module.integers("size"), site.module
    if min(target) < 1 and target.count(-1) != 1:
        raise Refusal(f"expected positive sizes, got {target}")
    is_batch = module.flag("batchMode", True)
    if module.options.get("batchMode") is None and x.rank and x.lengths is None:
        total, first = (
            sizes.in_example(site.scope, d) for d in (sizes.product(x.shape), x.shape[0])
        )
        is_batch = total != math.prod(target) or first == 1
        if total is None:  # Its elements cannot be counted, so see whether a row has enough.
            row = sizes.in_example(site.scope, sizes.product(x.shape[1:]))
            is_batch = row is None or row >= math.prod(target)
    return sizes.reshaped(site.scope, x, int(is_batch and x.rank > 0), target)


def reverse(site: Site, x: Tree, dimension: int) -> Tree:
    """Reverses a table, or a tensor along a dimension."""
    if isinstance(x, Slices):
        return sliced(_reversed(site, whole(x), x.axis), x.axis)
    if site.is_table(x):
        return entries(site, x)[::-1]
    x = site.tensor(x)
    return _reversed(site, x, site.axis(x, dimension))


def _reversed(site: Site, x: Flow, axis: int) -> Flow:
    op = site.op
    position = site.scope.axis(x, axis) if site.build.mask_follows else site.across(x, axis)
    if x.lengths is not None and axis == 0:
        lasts = op.Sub(op.CumSum(x.lengths, 0), 1)
        y = op.Gather(x.value, segments.runs(op, lasts, x.lengths, -1))
    else:
        y = op.Slice(x.value, [-1], [-TO_THE_END], [position], [-1])
    return x.holding(shaped(y, dims(x.value)))
