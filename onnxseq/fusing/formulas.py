"""Recognises an activation or a norm by its formula, however the graph spells it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy

from onnxseq.fusing.rows import Rows
from onnxseq.model.nodes import attribute, is_learned, kind, operands

Formula = Any
X = sympy.Symbol("x")
_MEAN, _RELU, _SIGMOID, _ERF, _TANH = sympy.symbols(
    "mean relu sigmoid erf tanh", cls=sympy.Function
)
_ROOT, _CUBIC = sympy.sqrt(2 / sympy.pi), sympy.Rational(44715, 10**6)
_MOST_VALUES, _MOST_OPERATIONS = 24, 40  # of one formula


def _gelu(x: Formula) -> Formula:
    return x / 2 * (1 + _ERF(x / sympy.sqrt(2)))


def _gelu_tanh(x: Formula) -> Formula:
    return x / 2 * (1 + _TANH(_ROOT * (x + _CUBIC * x**3)))


_ACTIVATIONS = {
    sympy.expand(_gelu(X)): "gelu",
    sympy.expand(_gelu_tanh(X)): "gelu_tanh",
    _RELU(X): "relu",
    X * _SIGMOID(X): "silu",
}
_NORMS = {"layer": X - _MEAN(X), "rms": X}  # what each divides by its root mean square
_EXACT = {
    float(number): number
    for positive in (
        0,
        sympy.S.Half,
        1,
        2,
        3,
        sympy.sqrt(2),
        1 / sympy.sqrt(2),
        _ROOT,
        _CUBIC,
        _ROOT * _CUBIC,
    )
    for number in (sympy.S(positive), -sympy.S(positive))
}
_OPERATIONS: dict[str, Callable[..., Formula]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Sub": lambda a, b: a - b,
    "Div": lambda a, b: a / b,
    "Pow": lambda a, b: a**b if b.is_Rational else None,
    "Max": lambda a, *others: _RELU(a) if others == (0,) else None,
    "Clip": lambda a, *bounds: _RELU(a) if bounds == (0,) else None,
    "Neg": lambda a: -a,
    "Reciprocal": lambda a: 1 / a,
    "Sqrt": sympy.sqrt,
    "Erf": _ERF,
    "Tanh": _TANH,
    "Sigmoid": _SIGMOID,
    "Relu": _RELU,
    **dict.fromkeys(("Identity", "Cast"), lambda a: a),
    "com.microsoft::Gelu": _gelu,
    "com.microsoft::FastGelu": lambda a, *bias: None if bias else _gelu_tanh(a),
}
_SWISHES = {"Swish": 1.0, "com.microsoft::QuickGelu": 1.702}  # with their usual alpha


class Function(NamedTuple):
    name: str
    values: tuple[ir.Value, ...]  # that it computes, with its result last
    epsilon: float = 0.0


def activations_of(x: ir.Value, rows: Rows) -> Iterator[Function]:
    for formula, values in _formulas(x, rows):
        if name := _activation(formula):
            yield Function(name, values)


def spelled_norms_of(x: ir.Value, rows: Rows) -> Iterator[Function]:
    """Without their scale and bias."""
    for formula, values in _formulas(x, rows):
        if norm := _norm(formula):
            yield Function(norm[0], values, norm[1])


@lru_cache(maxsize=1024)
def _activation(formula: Formula) -> str | None:
    # A power of a sum could take long to expand.
    is_plain = all(power.base.is_Atom for power in formula.atoms(sympy.Pow))
    return _ACTIVATIONS.get(sympy.expand(formula)) if is_plain else None


@lru_cache(maxsize=1024)
def _norm(formula: Formula) -> tuple[str, float] | None:
    for name, centred in _NORMS.items():
        square = _MEAN(centred**2)
        for total in (total for total in formula.atoms(sympy.Add) if square in total.args):
            epsilon = total - square
            if epsilon.is_Number and epsilon > 0 and formula == centred / sympy.sqrt(total):
                return name, float(epsilon)
    return None


def _formulas(x: ir.Value, rows: Rows) -> Iterator[tuple[Formula, tuple[ir.Value, ...]]]:
    """The values near `x` that follow from it and from numbers alone."""
    formulas, pending = {x: X}, [x]
    behind: dict[ir.Value, tuple[ir.Value, ...]] = {x: ()}
    while pending and len(formulas) < _MOST_VALUES:
        for node in rows.readers(pending.pop(0)):
            y = node.outputs[0]
            if y in formulas or not rows.holds(y) or rows.leading(y) != rows.leading(x):
                continue
            formula = _formula(node, formulas, rows)
            if formula is not None and sympy.count_ops(formula) <= _MOST_OPERATIONS:
                earlier = (v for read in node.inputs if read for v in behind.get(read, ()))
                formulas[y], behind[y] = formula, (*dict.fromkeys(earlier), y)
                pending.append(y)
                yield formula, behind[y]


def _formula(node: ir.Node, formulas: dict[ir.Value, Formula], rows: Rows) -> Formula:
    name, (first, second) = kind(node), operands(node, 2)
    if name == "ReduceMean":
        axes, last = rows.facts.constant(second), len(rows.leading(node.outputs[0]))
        is_last = axes is not None and axes.tolist() in ([-1], [last])
        return _MEAN(formulas[first]) if is_last and first in formulas else None
    if name not in (*_OPERATIONS, *_SWISHES, "Gelu"):
        return None
    given = [x for x in node.inputs if x is not None]
    terms = [formulas[x] if x in formulas else _number(x, node, rows) for x in given]
    if None in terms or given != list(node.inputs[: len(given)]):
        return None
    if name == "Gelu":
        return (_gelu_tanh if attribute(node, "approximate") == "tanh" else _gelu)(*terms)
    if name in _SWISHES:
        is_silu = attribute(node, "alpha", _SWISHES[name]) == 1
        return terms[0] * _SIGMOID(terms[0]) if is_silu else None
    return _OPERATIONS[name](*terms)


def _number(value: ir.Value, reader: ir.Node, rows: Rows) -> Formula:
    """A constant that float32 has rounded counts as the exact one."""
    array = rows.facts.constant(value)
    if array is None or array.size != 1 or not math.isfinite(number := float(array.item())):
        return None
    if rows.facts.literal(value) is None:
        # Optimisers store constants as initializers. One that does nothing is a new weight.
        is_idle = number == (0 if kind(reader) in ("Add", "Sub") else 1)
        if array.ndim or is_idle or not value.is_initializer() or is_learned(value):
            return None
    near = (exact for known, exact in _EXACT.items() if math.isclose(number, known, rel_tol=1e-6))
    return next(near, sympy.Float(number))
