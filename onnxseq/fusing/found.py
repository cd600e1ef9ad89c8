"""Nodes that one operator can replace."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir


class Linear(NamedTuple):
    weights: ir.Value
    transposed: bool  # whether they are `[outputs, inputs]`
    bias: ir.Value | None = None
    outputs: range | None = None  # if it computes only these


class Normalised(NamedTuple):
    name: str
    epsilon: float
    scale: ir.Value | None = None
    bias: ir.Value | None = None


@dataclass(frozen=True)
class Found:
    x: ir.Value
    values: tuple[ir.Value, ...] = ()  # that the nodes compute, with their result last
    linears: tuple[Linear, ...] = ()  # of a feed-forward block: up, down and gate
    activation: str = "none"
    hidden_dropout: float | None = None
    dropout: float | None = None  # before the residual
    residual: ir.Value | None = None
    norm: Normalised | None = None
    shared: tuple[ir.Value, ...] = ()  # those of a wider product that it is cut from

    @property
    def y(self) -> ir.Value:
        return (self.x, *self.values)[-1]

    def then(self, *values: ir.Value, **changes: Any) -> Found:
        return replace(self, values=(*self.values, *values), **changes)
