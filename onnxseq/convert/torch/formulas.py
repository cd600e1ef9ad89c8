"""Arithmetic on the sizes of inputs, for numpy, for a graph and for a message."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, constant


@dataclass(frozen=True)
class Formula:
    operator: str
    operands: tuple[Term, ...]


Term = Formula | str | float  # A string names a size.

# By ONNX's name: numpy's function, and how it is written.
_OPERATORS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (np.add, "({} + {})"),
    "Sub": (np.subtract, "({} - {})"),
    "Mul": (np.multiply, "({} * {})"),
    "Div": (np.divide, "({} / {})"),
    "Mod": (np.mod, "({} % {})"),
    "Pow": (np.power, "({} ** {})"),
    "Min": (np.minimum, "min({}, {})"),
    "Max": (np.maximum, "max({}, {})"),
    "Abs": (np.abs, "abs({})"),
    "Sign": (np.sign, "sign({})"),
    "Floor": (np.floor, "floor({})"),
    "Ceil": (np.ceil, "ceil({})"),
    "Round": (np.round, "round({})"),
    "Sqrt": (np.sqrt, "sqrt({})"),
    "Equal": (np.equal, "{} == {}"),
    "Less": (np.less, "{} < {}"),
    "LessOrEqual": (np.less_equal, "{} <= {}"),
    "Greater": (np.greater, "{} > {}"),
    "GreaterOrEqual": (np.greater_equal, "{} >= {}"),
    "Not": (np.logical_not, "not {}"),
    "And": (np.logical_and, "({} and {})"),
    "Or": (np.logical_or, "({} or {})"),
}


def formula(operator: str, *operands: Term) -> Formula:
    return Formula(operator, operands)


def parts(term: Term) -> Iterator[Term]:
    yield term
    for operand in term.operands if isinstance(term, Formula) else ():
        yield from parts(operand)


def names_in(term: Term) -> set[str]:
    return {part for part in parts(term) if isinstance(part, str)}


def is_computable(term: Term) -> bool:
    return all(part.operator in _OPERATORS for part in parts(term) if isinstance(part, Formula))


def renamed(term: Term, names: Mapping[str, str]) -> Term:
    if isinstance(term, Formula):
        return formula(term.operator, *(renamed(operand, names) for operand in term.operands))
    return names.get(term, term) if isinstance(term, str) else term


def evaluate(term: Term, sizes: Mapping[str, Any]) -> np.ndarray:
    """Each size may be an array of alternatives."""
    if not isinstance(term, Formula):
        return np.asarray(sizes[term] if isinstance(term, str) else term, float)
    with np.errstate(all="ignore"):
        return _OPERATORS[term.operator][0](*(evaluate(x, sizes) for x in term.operands))


def build(op: Op, term: Term, size: Callable[[str], ir.Value]) -> ir.Value:
    """In doubles, as `evaluate` is, which hold every size exactly."""
    if isinstance(term, str):
        return op.Cast(size(term), to=ir.DataType.DOUBLE)
    if not isinstance(term, Formula):
        return constant(op, float(term))
    operands = [build(op, operand, size) for operand in term.operands]
    if term.operator == "Mod":  # ONNX's takes the other sign, for floats.
        return op.Sub(operands[0], op.Mul(operands[1], op.Floor(op.Div(*operands))))
    return getattr(op, term.operator)(*operands)


def text(term: Term) -> str:
    if isinstance(term, Formula):
        return _OPERATORS[term.operator][1].format(*map(text, term.operands))
    return term if isinstance(term, str) else f"{term:.15g}"
