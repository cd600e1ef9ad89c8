"""The update of each weight, as graph nodes. Both follow PyTorch's formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph.building import FLOAT, Op, constant, shaped
from onnxseq.graph.emit import emit
from onnxseq.ops import optimizer

# From a weight, its gradient and its state, to the new weight and the new state.
Update = Callable[[Value, Value, Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class SGD:
    momentum: float
    weight_decay: float

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def updater(self, op: Op, rate: Value, scale: Value, step: Value) -> Update:
        def update(weight: Value, gradient: Value, state: Sequence[Value]) -> Sequence[Value]:
            direction = op.Mul(gradient, scale)
            if self.weight_decay:
                direction = op.Add(direction, op.Mul(weight, self.weight_decay))
            if state:
                direction = op.Add(op.Mul(state[0], self.momentum), direction)
            return [op.Sub(weight, op.Mul(direction, rate)), direction][: 1 + len(state)]

        return update


@dataclass(frozen=True)
class AdamW:
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    slots: ClassVar = ("mean", "square")

    def updater(self, op: Op, rate: Value, scale: Value, step: Value) -> Update:
        """`step` counts this one. Corrections are in float64: 1 - 0.999 loses half of float32."""
        double = ir.DataType.DOUBLE
        rate, scale, step = (op.Cast(x, to=double) for x in (rate, scale, step))
        beta1, beta2 = (constant(op, beta, double) for beta in self.betas)
        first, second = (op.Sub(1.0, op.Pow(beta, step)) for beta in (beta1, beta2))
        root = op.Sqrt(second)
        step_size, decay = (
            op.Div(op.Mul(rate, root), first),
            op.Sub(1.0, op.Mul(rate, self.weight_decay)),
        )
        factors = (scale, beta1, beta2, step_size, op.Mul(root, self.eps), decay)
        packed = op.Cast(op.Concat(*(op.Reshape(f, [1]) for f in factors), axis=0), to=FLOAT)
        shaped(packed, [6])
        return lambda weight, gradient, state: emit(
            op, optimizer.AdamW(), weight, gradient, *state, packed
        )
