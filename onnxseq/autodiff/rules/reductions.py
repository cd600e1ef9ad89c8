"""Reductions, running sums and softmax."""

from __future__ import annotations

from typing import Any

from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, vjp
from onnxseq.graph.building import INT64, Op, constant, count_to, dims, rank, shaped


class _Reduced:
    """The axes of a reduction, to reduce over them again and to put them back."""

    def __init__(self, op: Op, x: Value, axes: Value | None, keepdims: int, noop: int) -> None:
        self.op, self.x, self.noop = op, x, noop
        if axes is None or dims(axes) == [0]:
            axes = constant(op, [] if noop else list(range(rank(x))), INT64)
        elif not noop and not all(isinstance(count, int) for count in dims(axes)):
            # Only a run shows whether there are none, which stands for all.
            count = op.Where(op.Equal(op.Size(axes), 0), rank(x), 0)
            axes = shaped(op.Concat(axes, count_to(op, count), axis=0), [None])
        self.axes, self.kept = axes, bool(keepdims) or dims(axes) == [0]

    def restore(self, y: Value) -> Value:
        return y if self.kept else self.op.Unsqueeze(y, self.axes)

    def spread(self, y: Value) -> Value:
        return self.op.Expand(y, self.op.Shape(self.x))

    def again(self, op_type: str, x: Value) -> Value:
        return getattr(self.op, op_type)(x, self.axes, keepdims=1, noop_with_empty_axes=self.noop)


def _mean(op: Op, r: _Reduced, dy: Value, x: Value, y: Value) -> Value:
    count = op.ReduceProd(op.Concat(op.Gather(op.Shape(x), r.axes), [1], axis=0), keepdims=0)
    return r.spread(op.Div(dy, op.Cast(count, to=x.dtype)))


def _extreme(op: Op, r: _Reduced, dy: Value, x: Value, y: Value) -> Value:
    """Ties share the gradient evenly."""
    wins = op.Cast(op.Equal(x, y), to=x.dtype)
    return op.Mul(wins, op.Div(dy, r.again("ReduceSum", wins)))


def _product(op: Op, r: _Reduced, dy: Value, x: Value, y: Value) -> Value:
    """The product of the other factors, which `y / x` is not where one is zero."""
    is_zero = op.Equal(x, 0.0)
    safe, zeros = op.Where(is_zero, 1.0, x), op.Cast(is_zero, to=x.dtype)
    no_other_zero = op.Equal(r.again("ReduceSum", zeros), zeros)
    return op.Where(no_other_zero, op.Mul(dy, op.Div(r.again("ReduceProd", safe), safe)), 0.0)


def _norm(op: Op, r: _Reduced, dy: Value, x: Value, y: Value) -> Value:
    return op.Mul(x, op.Where(op.Equal(y, 0.0), 0.0, op.Div(dy, y)))


# Each is the input's gradient, from (op, reduced, dy, x, y), with dy and y of the input's rank.
_REDUCTIONS: dict[str, Any] = {
    "ReduceSum": lambda op, r, dy, x, y: r.spread(dy),
    "ReduceMean": _mean,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceProd": _product,
    "ReduceL1": lambda op, r, dy, x, y: op.Mul(dy, op.Sign(x)),
    "ReduceL2": _norm,
    "ReduceSumSquare": lambda op, r, dy, x, y: op.Mul(op.Add(dy, dy), x),
    "ReduceLogSum": lambda op, r, dy, x, y: r.spread(op.Div(dy, op.Exp(y))),
    "ReduceLogSumExp": lambda op, r, dy, x, y: op.Mul(dy, op.Exp(op.Sub(x, y))),
}


def _register(name: str) -> None:
    @vjp(name, inputs=(0,))
    def reduction(
        op: Op,
        dy: Value,
        x: Value,
        axes: Value | None = None,
        *,
        y: Value,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Gradients:
        r = _Reduced(op, x, axes, keepdims, noop_with_empty_axes)
        return (_REDUCTIONS[name](op, r, r.restore(dy), x, r.restore(y)),)


for _name in _REDUCTIONS:
    _register(_name)


def _over_space(op: Op, x: Value) -> _Reduced:
    return _Reduced(op, x, constant(op, list(range(2, rank(x))), INT64), 1, 1)


@vjp("GlobalAveragePool")
def global_average_pool(op: Op, dy: Value, x: Value, *, y: Value) -> Gradients:
    return (_mean(op, _over_space(op, x), dy, x, y),)


@vjp("GlobalMaxPool")
def global_max_pool(op: Op, dy: Value, x: Value, *, y: Value) -> Gradients:
    return (_extreme(op, _over_space(op, x), dy, x, y),)


@vjp("CumSum", inputs=(0,))
def cumsum(
    op: Op, dy: Value, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Gradients:
    return (op.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse),)


def _reaches_where(y: Value) -> bool:
    return any(
        node.op_type == "Where" or (node.op_type == "Cast" and _reaches_where(node.outputs[0]))
        for node in y.consumers()
    )


@vjp("Softmax")
def softmax(op: Op, dy: Value, x: Value, *, y: Value, axis: int = -1) -> Gradients:
    if _reaches_where(y):
        y = op.Where(op.IsNaN(y), 0.0, y)  # Attention discards the NaN of a row that is all masked.
    return (op.Mul(y, op.Sub(dy, op.ReduceSum(op.Mul(dy, y), [axis % rank(x)]))),)


@vjp("LogSoftmax")
def log_softmax(op: Op, dy: Value, x: Value, *, y: Value, axis: int = -1) -> Gradients:
    return (op.Sub(dy, op.Mul(op.Exp(y), op.ReduceSum(dy, [axis % rank(x)]))),)
