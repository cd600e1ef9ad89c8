"""Layer, instance, batch and Lp normalisation."""

from __future__ import annotations

from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, vjp
from onnxseq.autodiff.rules.broadcasting import unbroadcast
from onnxseq.graph.building import Op, rank
from onnxseq.ops.dense.functions import standardise_backward


def _per_channel(op: Op, parameter: Value, x: Value) -> Value:
    return op.Reshape(parameter, [-1] + [1] * (rank(x) - 2))


def _channel_sums(op: Op, value: Value, x: Value) -> Value:
    return op.ReduceSum(value, [0, *range(2, rank(x))], keepdims=0)


@vjp("LayerNormalization", knows=("stash_type",))
def layer_norm(
    op: Op,
    dy: Value,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Gradients:
    dx, z = standardise_backward(
        op, op.Mul(dy, scale), x, list(range(axis % rank(x), rank(x))), epsilon
    )
    return dx, unbroadcast(op, op.Mul(dy, z), scale, x), bias and unbroadcast(op, dy, bias, x)


@vjp("InstanceNormalization")
def instance_norm(
    op: Op, dy: Value, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Gradients:
    dz = op.Mul(dy, _per_channel(op, scale, x))
    dx, z = standardise_backward(op, dz, x, list(range(2, rank(x))), epsilon)
    return dx, _channel_sums(op, op.Mul(dy, z), x), _channel_sums(op, dy, x)


@vjp("BatchNormalization", knows=("momentum",))
def batch_norm(
    op: Op,
    dy: Value,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
) -> Gradients:
    dz, dbias = op.Mul(dy, _per_channel(op, scale, x)), _channel_sums(op, dy, x)
    if training_mode:
        dx, z = standardise_backward(op, dz, x, [0, *range(2, rank(x))], epsilon)
        return dx, _channel_sums(op, op.Mul(dy, z), x), dbias
    spread = op.Add(variance, epsilon)
    deviation = op.Sqrt(spread)
    centred = op.Sub(x, _per_channel(op, mean, x))
    dscale = op.Div(_channel_sums(op, op.Mul(dy, centred), x), deviation)
    return (
        op.Div(dz, _per_channel(op, deviation, x)),
        dscale,
        dbias,
        op.Neg(op.Div(op.Mul(dbias, scale), deviation)),
        op.Div(op.Mul(op.Mul(dscale, scale), -0.5), spread),
    )


@vjp("LpNormalization")
def lp_norm(op: Op, dy: Value, x: Value, *, y: Value, axis: int = -1, p: int = 2) -> Gradients:
    axes = [axis % rank(x)]
    norm = op.ReduceL1(x, axes) if p == 1 else op.ReduceL2(x, axes)
    radial = op.Mul(op.Sign(x) if p == 1 else y, op.ReduceSum(op.Mul(dy, y), axes))
    return (op.Where(op.Equal(norm, 0.0), 0.0, op.Div(op.Sub(dy, radial), norm)),)
