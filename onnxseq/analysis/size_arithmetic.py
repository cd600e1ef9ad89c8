"""The arithmetic by which exporters compute shapes, done on symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import Algebra, Size, number, product, quotient
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands

if TYPE_CHECKING:
    from onnxseq.analysis.shapes import Shapes

_HOLD_SIZES = (ir.DataType.INT32, ir.DataType.INT64)  # Another type may wrap round.


def _divided(algebra: Algebra, a: Size, b: Size) -> Size | None:
    if (exact := quotient(a, b)) is not None or not algebra.seen(b):
        return exact
    if b.is_Integer and b > 0 and algebra.is_nonnegative(a):
        return algebra.floor(a, int(b))
    sign = {"nonnegative": True} if a.is_nonnegative and b.is_nonnegative else {}
    seen = int(algebra.seen(a) / algebra.seen(b))
    return (
        number(seen) if a.is_Integer and b.is_Integer else algebra.symbol((a, "/", b), seen, **sign)
    )


def _remainder(algebra: Algebra, a: Size, b: Size) -> Size | None:
    is_plain = b.is_Integer and b > 0 and algebra.is_nonnegative(a)
    return a - b * algebra.floor(a, int(b)) if is_plain else None


def _is_less(algebra: Algebra, a: Size, b: Size) -> Size | None:
    if algebra.is_nonnegative(a - b):
        return number(0)
    return number(1) if algebra.is_nonnegative(b - a - 1) else None


def _is_equal(algebra: Algebra, a: Size, b: Size) -> Size | None:
    differs = _is_less(algebra, a, b) or _is_less(algebra, b, a)
    return number(0) if differs else _flag((a - b).is_zero)


def _flag(verdict: bool | None) -> Size | None:
    return None if verdict is None else number(verdict)


# None is an entry that cannot be told.
_BY_ENTRY: dict[str, Callable[..., Size | None]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Neg": lambda _, a: -a,
    "Abs": lambda _, a: a if a.is_nonnegative else -a if a.is_negative else None,
    "Mul": lambda _, a, b: product(a, b),
    "Div": _divided,
    "Mod": _remainder,
    "Min": lambda algebra, a, b=None, *more: None if more or b is None else algebra.least(a, b),
    "Max": lambda algebra, a, b=None, *more: (
        None if more or b is None else b + algebra.not_negative(a - b)
    ),
    "Equal": _is_equal,
    "Less": _is_less,
    "Greater": lambda algebra, a, b: _is_less(algebra, b, a),
    "Where": lambda _, flag, a, b: {1: a, 0: b}.get(flag),
}


def evaluate(shapes: Shapes, node: ir.Node) -> np.ndarray | None:
    """The entries of the node's first output, flat, if they follow from those of its inputs."""
    name, inputs = kind(node), operands(node, len(node.inputs))
    if name in ("Shape", "Size") and inputs[0] in shapes:
        sizes = shapes.dims(inputs[0])[attribute(node, "start") : attribute(node, "end")]
        return np.array(sizes if name == "Shape" else [product(*sizes)], object)
    if not all(x is None or shapes.is_small(x) for x in inputs):
        return None
    result: Any = None
    arrays = [shapes.contents(x) for x in inputs if x is not None]
    settings = [shapes.constant(x) for x in inputs[1:] if x is not None]
    if name in _BY_ENTRY:
        result = np.frompyfunc(_BY_ENTRY[name], 1 + len(arrays), 1)(shapes.algebra, *arrays)
    elif name in RESHAPES or (name == "Cast" and attribute(node, "to") in _HOLD_SIZES):
        result = arrays[0]
    elif name == "Concat":
        result = np.concatenate(arrays, attribute(node, "axis"))
    elif name == "ReduceProd" and arrays[0].ndim == 1:
        result = product(*arrays[0])
    elif name == "Gather" and None not in settings:
        result = arrays[0].take(settings[0], attribute(node, "axis", 0))
    elif name == "Slice" and None not in settings and arrays[0].ndim == 1:
        (start,), (end,), _, (step,) = (shapes.constant(x) or [1] for x in operands(node, 5)[1:])
        result = arrays[0][start:end:step]
    return None if result is None else np.array(result, object).ravel()
