"""Classes with weights that treat each position, or each window of steps, by itself."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.arithmetic import masked
from onnxseq.convert.saved.layer import SavedLayer, shared
from onnxseq.graph.building import BOOL, FLOAT, INT64, cast, constant, dims, shaped
from onnxseq.graph.checks import check_name
from onnxseq.nn.convolution import convolve
from onnxseq.nn.dense import affine
from onnxseq.nn.flow import Flow, Flows, Refusal
from onnxseq.ops.variable_length import Unfold

MAX_REACH = 2**12  # of a stride, a pooling window or padding
_NO_NORM = 1e38


@shared.rule("Linear")
def linear(layer: SavedLayer, x: Flows) -> Flows:
    outputs, inputs = layer.shape("weight", 2)
    x = layer.scope.features(layer.tensor(x), inputs)
    weight, bias = layer.weight("weight", outputs, inputs), layer.weight("bias", outputs)
    return x.holding(affine(layer.op, x.value, weight, bias))


def lookup(layer: SavedLayer, x: Flows, first: int, padding: int | None) -> Flow:
    """The table's first row is for the id `first`, and the id `padding` gives zeros."""
    x, op, (count, features) = layer.tensor(x), layer.op, layer.shape("weight", 2)
    if x.dtype == BOOL:
        raise Refusal("expected ids, got bool")
    ids = cast(op, x.value, INT64)
    valid = op.GreaterOrEqual(ids, first)
    if x.dtype.is_floating_point():
        valid = op.And(valid, op.Equal(op.Cast(ids, to=x.dtype), x.value))
    # Gather would count a negative row from the end.
    rows = shaped(op.Where(valid, op.Sub(ids, first), count), dims(x.value))
    name = check_name(layer.scope.label, f"whole ids from {first} to {first + count - 1}")
    found = op.Gather(layer.weight("weight", count, features), rows, _name=name)
    y = x.holding(_within_norm(layer, shaped(found, [*dims(x.value), features])))
    return y if padding is None else masked(layer, y, shaped(op.Equal(ids, padding), dims(x.value)))


def _within_norm(layer: SavedLayer, rows: ir.Value) -> ir.Value:
    if (most := layer.module.number("maxNorm", _NO_NORM)) >= _NO_NORM:
        return rows
    if not (most > 0 and 1e-3 < (power := layer.module.number("normType", 2)) < 1e3):
        raise Refusal("expected a positive maxNorm and normType")
    op = layer.op
    limit, p, root, tiny = (constant(op, n, FLOAT) for n in (most, power, 1 / power, 1e-30))
    norm = op.Pow(op.Add(op.ReduceSum(op.Pow(op.Abs(rows), p), [-1]), tiny), root)
    return shaped(op.Mul(rows, op.Div(limit, op.Max(norm, limit))), dims(rows))


@shared.rule("TemporalConvolution")
def temporal_convolution(layer: SavedLayer, x: Flows) -> Flows:
    module, scope, op = layer.module, layer.scope, layer.op
    height = "H" if "kH" in module.options else "W"  # cudnn's is a spatial one, upright.
    kernel = module.integer(f"k{height}", least=1)
    stride = module.integer(f"d{height}", 1, 1, MAX_REACH)
    padding = module.integer("padH", 0, 0, MAX_REACH)
    outputs, inputs = layer.shape("weight")[0], module.integer("inputFrameSize", least=1)
    weight = layer.weight("weight", outputs, kernel * inputs)
    x = scope.features(layer.tensor(x), inputs)
    if x.rank not in (2, 3):
        raise Refusal(f"expected [steps, features] or a batch of them, got rank {x.rank}")
    layer.across(x, x.rank - 2)
    unfold = Unfold(kernel, stride, 1, padding, padding)
    if x.lengths is not None and x.rank == 3:  # The original takes time for the batch.
        y = convolve(scope, Flow(x.value), unfold, weight, layer.weight("bias", outputs))
    else:
        y = convolve(scope, x, unfold, weight, layer.weight("bias", outputs))
        if x.lengths is not None:
            return y
    steps = x.shape[-2] - unfold.needed
    steps = (steps if stride == 1 else steps // stride) + 1
    if (known := sizes.in_example(scope, steps)) is not None and known < 1:
        raise Refusal(f"expected at least {unfold.needed} steps")
    return x.holding(shaped(op.Identity(y.value), [*dims(x.value)[:-2], steps, outputs]))
