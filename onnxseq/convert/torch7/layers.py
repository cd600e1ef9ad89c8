"""The classes of Torch7's `nn` that BigDL lacks, or has with another meaning."""

from __future__ import annotations

import math

import numpy as np

from onnxseq import nn
from onnxseq.convert.saved import arithmetic, containers, dense, shapes, sizes, spatial, tables
from onnxseq.convert.saved.arithmetic import pointwise
from onnxseq.convert.saved.layer import Rules, SavedLayer
from onnxseq.convert.torch7.reader import Table
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, constant, dims, reshape, shaped, size
from onnxseq.nn.flow import Flow, Flows, Refusal

rules = Rules(SpatialAveragePooling=spatial.average_pooling, DataParallelTable=containers.decorator)


@rules.rule("Narrow")
def narrow(layer: SavedLayer, x: Flows) -> Flows:
    index, length = layer.module.integer("index"), layer.module.integer("length", 1)
    if index == 0:
        raise Refusal("expected an offset that counts from 1")
    if index > 0:
        return shapes.narrow(layer, x, index - 1, length)
    # A negative offset does not count from the end: it keeps all but the last `length` entries.
    if length < 0 and index - length - 2 < 1:
        raise Refusal("expected a window that holds something")
    return shapes.narrow(layer, x, 0, -length - 1 if length >= 0 else index - length - 2)


@rules.rule("NarrowTable")
def narrow_table(layer: SavedLayer, x: Flows) -> Flows:
    if layer.module.integer("length", 1) < 0:
        layer.warn(
            "length",
            "Torch7 returns an empty table for a negative length. "
            "The exported model counts it from the end, as BigDL does",
        )
    return tables.narrow_entries(layer, x)


@rules.rule("PaddingReshape")
def padding_reshape(layer: SavedLayer, x: Flows) -> Flows:
    return layer.use(nn.PaddingReshape, on=layer.tensor(x))


@rules.rule("View")
def view(layer: SavedLayer, x: Flows) -> Flows:
    """Elements that the sizes leave over make a batch."""
    x, target = layer.tensor(x), layer.module.integers("size")
    leading = x.rank - layer.module.integer("numInputDims", x.rank, 0, x.rank)
    if -1 in target and leading:
        return sizes.reshaped(layer.scope, sizes.rows(layer.scope, x, leading), 1, target)
    if -1 not in target:
        alone = sizes.in_example(layer.scope, sizes.product(x.shape)) == math.prod(target)
        # Within VariableLength the original sees many rows, where we see one.
        target = target if alone and not leading and not layer.build.packed else [-1, *target]
    return sizes.reshaped(layer.scope, x, 0, target)


@rules.rule("Transpose")
def transpose(layer: SavedLayer, x: Flows) -> Flows:
    x, swaps = layer.tensor(x), layer.module.options.get("permutations")
    offset = x.rank - layer.module.integer("numInputDims", x.rank, 0, x.rank)
    if not isinstance(swaps, Table):
        raise Refusal("expected the file to give its permutations")
    order = list(range(len(dims(x.value))))
    for swap in swaps.sequence():
        pair = swap.sequence()[:2] if isinstance(swap, Table) else []
        if [type(d) for d in pair] != [int, int] or min(pair) < 1:
            raise Refusal("expected pairs of dimensions that count from 1")
        a, b = (x.stacked + layer.axis(x, d + offset) for d in pair)
        order[a], order[b] = order[b], order[a]
    if x.lengths is not None and order[0]:
        raise Refusal("cannot move time, which stays the first dimension inside VariableLength")
    return x.holding(sizes.transposed(layer.op, x.value, order))


@rules.rule("Squeeze")
def squeeze(layer: SavedLayer, x: Flows) -> Flows:
    """Drops the axes that have size 1 in the example."""
    x, scope, op = layer.tensor(x), layer.scope, layer.op
    dim, sample_rank = (layer.module.integer(name, None) for name in ("dim", "numInputDims"))
    first = int(sample_rank is not None and x.rank == sample_rank + 1)
    if layer.build.packed:
        first = max(first, 1 if x.lengths is None else 2)  # Time, and Torch7's rows.
    for axis in (
        reversed(range(first, x.rank)) if dim is None else [layer.axis(x, dim, sample_rank)]
    ):
        is_time = x.lengths is not None and axis == 0
        if sizes.in_example(scope, x.shape[axis]) != 1 or x.rank == 1 or is_time:
            continue
        sizes.fix(scope, x.shape[axis])
        if x.shape[axis] != 1:
            wrong = op.Not(op.Equal(size(op, x.value, scope.axis(x, axis)), 1))
            x = x.holding(checks.guard_tensor(op, x.value, wrong, scope.label, "a size of 1"))
        x = sizes.without_axis(op, x, axis)
    return x


@rules.rule("Unsqueeze")
def unsqueeze(layer: SavedLayer, x: Flows) -> Flows:
    x = layer.tensor(x)
    offset = x.rank - layer.module.integer("numInputDims", x.rank, 0, x.rank)
    axis = layer.module.integer("pos", least=1 - offset, most=x.rank + 1 - offset) - 1 + offset
    if x.lengths is not None and axis == 0:
        raise Refusal("cannot put an axis in front of time inside VariableLength")
    return sizes.with_axis(layer.op, x, axis)


@rules.rule("Bottle")
def bottle(layer: SavedLayer, x: Flows) -> Flows:
    x = layer.tensor(x)
    axes = x.rank - layer.module.integer("nInputDim", 2, least=1) + 1
    return containers.on_rows(layer, x, axes) if axes > 1 else layer.run(0, x)


@rules.rule("CAddTable", "CSubTable", "CMulTable")
def elementwise(layer: SavedLayer, x: Flows) -> Flows:
    return arithmetic.combine(layer, x, _shaped_as_first)


def _shaped_as_first(layer: SavedLayer, parts: list[Flow]) -> list[Flow]:
    """Torch7 does not broadcast, and asks only that the numbers of elements agree."""
    scope, op, first = layer.scope, layer.op, parts[0]

    def aligned(x: Flow) -> Flow:
        mine, wanted = ([sizes.in_example(scope, d) for d in part.shape] for part in (x, first))
        pairs = zip(mine, wanted, strict=False)
        if len(mine) == len(wanted) and all(a == b or None in (a, b) for a, b in pairs):
            return x
        totals = [sizes.product(part.shape) for part in (x, first)]
        if len({sizes.in_example(scope, total) for total in totals} - {None}) > 1:
            raise Refusal(f"expected entries of one size, got {wanted} and {mine}")
        if (x.lengths is None, x.stacked) != (first.lengths is None, first.stacked):
            return x
        scope.link_sizes(*totals)
        wrong = checks.differs(op, sizes.count(op, x.value), sizes.count(op, first.value))
        value = checks.guard_tensor(op, x.value, wrong, scope.label, "entries of one size")
        return x.holding(reshape(op, value, op.Shape(first.value), dims(first.value)))

    return [first, *map(aligned, parts[1:])]


def _vectors(layer: SavedLayer, x: Flows) -> list[Flow]:
    """Two vectors, or two batches of them, as batches."""
    pair = [layer.floats(part) for part in tables.tensors(layer, x, 2)]
    if pair[0].rank not in (1, 2) or (pair[0].rank == 1 and pair[0].lengths is not None):
        raise Refusal(f"expected vectors or batches of them, got rank {pair[0].rank}")
    return [sizes.with_axis(layer.op, part, 0) if part.rank == 1 else part for part in pair]


def _dot(layer: SavedLayer, a: Flow, b: Flow) -> Flow:
    return layer.use(nn.Sum, 1, on=layer.use(nn.Multiply, on=(a, b)))


@rules.rule("DotProduct")
def dot_product(layer: SavedLayer, x: Flows) -> Flows:
    return _dot(layer, *_vectors(layer, x))


@rules.rule("CosineDistance")
def cosine_similarity(layer: SavedLayer, x: Flows) -> Flows:
    a, b = _vectors(layer, x)
    squares = (pointwise(layer, _dot(layer, v, v), "Add", 1e-12) for v in (a, b))
    scales = [pointwise(layer, square, "Pow", -0.5) for square in squares]
    return layer.use(nn.Multiply, on=(_dot(layer, a, b), *scales))


@rules.rule("PairwiseDistance")
def pairwise_distance(layer: SavedLayer, x: Flows) -> Flows:
    (a, b), power = _vectors(layer, x), layer.module.number("norm", 2)
    if not 0 < power < math.inf:
        raise Refusal(f"expected a positive, finite norm, got {power}")
    gaps = pointwise(layer, layer.use(nn.Add, on=(a, pointwise(layer, b, "Neg"))), "Abs")
    total = layer.use(nn.Sum, 1, on=pointwise(layer, gaps, "Pow", power))
    # The root has no finite slope at zero, which is where two equal vectors land.
    return pointwise(layer, pointwise(layer, total, "Max", 1e-30), "Pow", 1 / power)


@rules.rule("MM")
def matrix_product(layer: SavedLayer, x: Flows) -> Flows:
    scope, op = layer.scope, layer.op
    pair = [layer.floats(part) for part in tables.tensors(layer, x, 2)]
    if pair[0].dtype != pair[1].dtype:
        pair = [scope.floats(part) for part in pair]
    kinds = {(part.rank, part.stacked, part.lengths is None) for part in pair}
    if len(kinds) > 1 or pair[0].rank not in ((2, 3) if pair[0].lengths is None else (3,)):
        raise Refusal("expected two matrices, or two batches of them")
    last = len(dims(pair[0].value)) - 1
    for part in pair:
        scope.axis(part, -1), scope.axis(part, -2)
    a, b = (
        sizes.moved(op, part.value, last, last - layer.module.flag(name))
        for part, name in zip(pair, ("transA", "transB"), strict=True)
    )
    for mine, theirs in [*((axis, axis) for axis in range(last - 1)), (last, last - 1)]:
        if not scope.link_sizes(dims(a)[mine], dims(b)[theirs]):
            wrong = op.Not(op.Equal(size(op, a, mine), size(op, b, theirs)))
            a = checks.guard_tensor(op, a, wrong, scope.label, "matrices whose sizes match")
    return pair[0].holding(shaped(op.MatMul(a, b), [*dims(a)[:-1], dims(b)[-1]]))


@rules.rule("LookupTable")
def lookup_table(layer: SavedLayer, x: Flows) -> Flows:
    return dense.lookup(layer, x, first=1, padding=None)


@rules.rule("LookupTableMaskZero")
def lookup_table_with_padding(layer: SavedLayer, x: Flows) -> Flows:
    return dense.lookup(layer, x, first=0, padding=0)


def _per_plane(layer: SavedLayer, x: Flows, planes: int, axis: int) -> tuple[Flow, list[int]]:
    """`x` as float32, and the shape in which one number for each plane broadcasts over it."""
    x = layer.scope.floats(layer.tensor(x))
    layer.scope.expect_size(dims(x.value)[layer.scope.axis(x, axis)], planes, f"{planes} planes")
    return x, [planes, *[1] * (x.rank - 1 - axis % x.rank)]


@rules.rule("PReLU")
def prelu(layer: SavedLayer, x: Flows) -> Flows:
    x, shape, op = layer.scope.floats(layer.tensor(x)), [1], layer.op
    if (planes := layer.shape("weight", 1)[0]) > 1:
        x, shape = _per_plane(layer, x, planes, int(x.rank > 1))
    return x.holding(shaped(op.PRelu(x.value, layer.weight("weight", *shape)), dims(x.value)))


@rules.rule("BatchNormalization", "SpatialBatchNormalization")
def batch_normalization(layer: SavedLayer, x: Flows) -> Flows:
    """The running statistics are constants, so training leaves them alone."""
    options, op = layer.module.options, layer.op
    mean, spread = (
        options.get("running_mean"),
        options.get("running_var", options.get("running_std")),
    )
    if not (
        isinstance(mean, np.ndarray)
        and isinstance(spread, np.ndarray)
        and mean.shape == spread.shape == (mean.size,)
        and (mean.size == 1 or 0 not in mean.strides)
    ):
        raise Refusal("expected the file to give its running statistics")
    axis = -3 if layer.module.kind.startswith("Spatial") else int(layer.tensor(x).rank > 1)
    x, shape = _per_plane(layer, x, len(mean), axis)
    with np.errstate(all="ignore"):
        # Old files hold the scale itself.
        scale = (
            (spread + layer.module.number("eps", 1e-5)) ** -0.5
            if "running_var" in options
            else spread
        )
        centre, scale = (constant(op, np.array(a).reshape(shape), FLOAT) for a in (mean, scale))
    y = op.Mul(op.Sub(x.value, centre), scale)
    for name, apply in (("weight", op.Mul), ("bias", op.Add)):
        y = y if (weight := layer.weight(name, *shape)) is None else apply(y, weight)
    return x.holding(shaped(y, dims(x.value)))
