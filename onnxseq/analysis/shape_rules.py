"""The shapes that onnx's inference loses: those that take arithmetic, or that show sizes equal.

A rule gives the sizes of each output, with None for one that it does not know.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxseq.analysis.algebra import Size, fixed, number, product, quotient
from onnxseq.analysis.calls import works_on_last_axis
from onnxseq.model.nodes import ELEMENTWISE, attribute, microsoft, operands
from onnxseq.model.rule_table import RuleTable
from onnxseq.model.windows import POOLS, windows_of
from onnxseq.ops.rnn.standard import CELLS

if TYPE_CHECKING:
    from onnxseq.analysis.shapes import Shapes

Found = Sequence[Sequence[Size | None]]
Rule = Callable[["Shapes", ir.Node], Found]
RULES = RuleTable[Rule]()
_rule = RULES.rule
_ENDLESS = 2**31 - 1  # how exporters write the end of a slice that has none


def _broadcast(shapes: Shapes, *operands: Sequence[Size]) -> list[Size | None]:
    result: list[Size | None] = []
    for axis in range(-max(map(len, operands)), 0):
        first, *others = {dims[axis] for dims in operands if len(dims) >= -axis} - {1} or [
            number(1)
        ]
        seen = set(map(shapes.algebra.seen, (first, *others)))
        if others and (1 in seen or shapes.strict):
            result.append(next((size for size in (first, *others) if fixed(size)), None))
            continue
        for other in others:
            first = shapes.algebra.equate(first, other)
        result.append(first)
    return result


def _inputs(shapes: Shapes, node: ir.Node) -> list[list[Size]]:
    return [[] if x is None else shapes.dims(x) for x in node.inputs]


def _entries(shapes: Shapes, node: ir.Node, index: int) -> list[Size] | None:
    value = operands(node, index + 1)[index]
    return list(shapes.contents(value).flat) if shapes.is_small(value) else None


def _width(shapes: Shapes, node: ir.Node) -> Size:
    """The last size of the output, where weights or attributes decide it."""
    return number(shapes.array(node.outputs[0]).shape[-1])


@_rule(*ELEMENTWISE)
def _elementwise(shapes: Shapes, node: ir.Node) -> Found:
    return [_broadcast(shapes, *_inputs(shapes, node))]


def of_call(shapes: Shapes, node: ir.Node) -> Found:
    """A node that `emit` wrote declares its fixed sizes rightly."""
    first = (_inputs(shapes, node) or [[]])[0]
    if node.domain == "onnxseq.attention" and node.op_type != "AttentionGrad":
        return [first]
    if first and works_on_last_axis(node, len(first)):
        leading = _broadcast(shapes, *(dims[:-1] for dims in _inputs(shapes, node)))
        return [[*leading, _width(shapes, node) if fixed(first[-1]) else None]]
    return [[number(n) if type(n) is int else None for n in y.shape or ()] for y in node.outputs]


@_rule("Expand")
def _expand(shapes: Shapes, node: ir.Node) -> Found:
    target = _entries(shapes, node, 1)
    return [] if target is None else [_broadcast(shapes, _inputs(shapes, node)[0], target)]


@_rule("ConstantOfShape")
def _filled(shapes: Shapes, node: ir.Node) -> Found:
    return [_entries(shapes, node, 0) or []]


@_rule("Tile")
def _tile(shapes: Shapes, node: ir.Node) -> Found:
    return [list(map(product, _inputs(shapes, node)[0], _entries(shapes, node, 1) or []))]


@_rule("Range")
def _range(shapes: Shapes, node: ir.Node) -> Found:
    start, limit, delta = (_entries(shapes, node, i) for i in range(3))
    if start is None or limit is None or delta != [1]:
        return []
    return [[shapes.algebra.not_negative(limit[0] - start[0])]]


@_rule("Reshape")
def _reshape(shapes: Shapes, node: ir.Node) -> Found:
    dims, target = _inputs(shapes, node)[0], _entries(shapes, node, 1)
    if target is None:
        return []
    copies = not attribute(node, "allowzero")
    sizes = [dims[i] if size == 0 and copies else size for i, size in enumerate(target)]
    if -1 not in sizes:
        shapes.algebra.equate(product(*dims), product(*sizes))
        return [sizes]
    rest = quotient(product(*dims), -product(*sizes))
    return [[rest if size == -1 else size for size in sizes]]


@_rule("Flatten")
def _flatten(shapes: Shapes, node: ir.Node) -> Found:
    (dims,), axis = _inputs(shapes, node), attribute(node, "axis", 1)
    return [[product(*dims[:axis]), product(*dims[axis:])]]


@_rule("Concat")
def _concat(shapes: Shapes, node: ir.Node) -> Found:
    parts = _inputs(shapes, node)
    along, result = attribute(node, "axis") % len(parts[0]), list(parts[0])
    for part in parts[1:]:
        result = [
            a + b if axis == along else shapes.algebra.equate(a, b)
            for axis, (a, b) in enumerate(zip(result, part, strict=False))
        ]
    return [result]


@_rule("Slice")
def _slice(shapes: Shapes, node: ir.Node) -> Found:
    algebra, dims = shapes.algebra, _inputs(shapes, node)[0]
    starts, ends = _entries(shapes, node, 1), _entries(shapes, node, 2)
    if starts is None or ends is None:
        return []
    given = operands(node, 5)[3:]
    axes = range(len(starts)) if given[0] is None else shapes.constant(given[0])
    steps = [1] * len(starts) if given[1] is None else shapes.constant(given[1])
    if axes is None or steps is None:
        return []

    def place(index: Size, whole: Size) -> Size | None:
        if algebra.is_nonnegative(index):
            return whole if (fixed(index) or 0) >= _ENDLESS else algebra.least(index, whole)
        return algebra.not_negative(whole + index) if algebra.is_nonnegative(-index - 1) else None

    result: list[Size | None] = list(dims)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, last = place(start, dims[axis]), place(end, dims[axis])
        seen = shapes.array(node.outputs[0]).shape[axis]
        if None not in map(fixed, (start, end, dims[axis])):
            result[axis] = number(seen)
        elif first is not None and last is not None and step == 1:
            result[axis] = algebra.not_negative(last - first)
        elif first is not None and last is not None and step > 1:
            result[axis] = algebra.floor(algebra.not_negative(last - first) + step - 1, step)
        else:
            key = (dims[axis], start, end, step)
            result[axis] = algebra.symbol(key, seen, nonnegative=True)
    return [result]


@_rule("Pad")
def _pad(shapes: Shapes, node: ir.Node) -> Found:
    dims, pads, given = _inputs(shapes, node)[0], _entries(shapes, node, 1), operands(node, 4)[3]
    axes = range(len(dims)) if given is None else shapes.constant(given)
    if pads is None or axes is None:
        return []
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        dims[axis] += before + after
    return [dims]


@_rule("Conv", *POOLS)
def _sliding(shapes: Shapes, node: ir.Node) -> Found:
    algebra, (x, *weights) = shapes.algebra, _inputs(shapes, node)
    kernel: Any = list(map(fixed, weights[0][2:])) if weights else attribute(node, "kernel_shape")
    if None in kernel:
        return []
    result, seen = [x[0], weights[0][0] if weights else x[1]], shapes.seen_shape(node.outputs[0])
    for size, window, n in zip(x[2:], windows_of(node, kernel), seen[2:], strict=True):
        if window is None or fixed(size) is not None:
            result.append(None if fixed(size) is None else number(n))
            continue
        span, stride, before, after = window
        if attribute(node, "ceil_mode"):  # But no window starts in the padding.
            after = min(after + stride - 1, span - 1)
        result.append(algebra.floor(size + before + after - span, stride) + 1)
        algebra.note_at_least(result[-1], 1)
    return [result, result]


@_rule("TopK")
def _top(shapes: Shapes, node: ir.Node) -> Found:
    dims = _inputs(shapes, node)[0]
    dims[attribute(node, "axis", -1)] = (_entries(shapes, node, 1) or [None])[0]
    return [dims, dims]


@_rule("MatMul", "MatMulInteger", *microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat"))
def _product(shapes: Shapes, node: ir.Node) -> Found:
    a, b, *_ = _inputs(shapes, node)
    shapes.algebra.equate(a[-1], b[-2:][0])
    return [[*_broadcast(shapes, a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]]]


@_rule(*CELLS)
def _recurrence(shapes: Shapes, node: ir.Node) -> Found:
    (steps, batch, width), W, R, *optional = _inputs(shapes, node)
    shapes.algebra.equate(width, W[2])
    for lengths in filter(None, optional[1:2]):
        batch = shapes.algebra.equate(batch, lengths[0])
    return [[steps, R[0], batch, R[2]], *[[R[0], batch, R[2]]] * 2]


@_rule("SimplifiedLayerNormalization", *microsoft("QuantizeLinear", "DequantizeLinear"))
@_rule(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "RotaryEmbedding"))
def _same_shape(shapes: Shapes, node: ir.Node) -> Found:
    dims = _inputs(shapes, node)[0]
    return [dims, [], [], dims]


@_rule(*microsoft("GatherBlockQuantized"))
def _lookup(shapes: Shapes, node: ir.Node) -> Found:
    table, ids, *_ = _inputs(shapes, node)
    is_plain = len(table) == 2 and fixed(table[1]) and not attribute(node, "gather_axis")
    return [[*ids, _width(shapes, node)]] if is_plain else []


@_rule(*microsoft("QGemm"))
def _quantised_gemm(shapes: Shapes, node: ir.Node) -> Found:
    a, _, _, b, *_ = _inputs(shapes, node)
    return [[a[attribute(node, "transA", 0)], b[1 - attribute(node, "transB", 0)]]]


@_rule(*microsoft("MatMulNBits", "MatMulBnb4"))
def _same_rows(shapes: Shapes, node: ir.Node) -> Found:
    return [[*_inputs(shapes, node)[0][:-1], _width(shapes, node)]]


@_rule(*microsoft("EmbedLayerNormalization"))
def _embedding(shapes: Shapes, node: ir.Node) -> Found:
    ids, *others = _inputs(shapes, node)
    for other in (*others[:1], *others[6:7]):  # The token types and the mask.
        list(map(shapes.algebra.equate, ids, other))
    embedded = [*ids, _width(shapes, node)]
    return [embedded, ids[:1], embedded]


@_rule(*microsoft("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"))
def _fused_attention(shapes: Shapes, node: ir.Node) -> Found:
    presents = _presents(shapes, node, 6) if node.op_type == "MultiHeadAttention" else []
    return [[*_inputs(shapes, node)[0][:2], _width(shapes, node)], *presents]


@_rule("Attention")
def _attention(shapes: Shapes, node: ir.Node) -> Found:
    q, _, v, *_ = _inputs(shapes, node)
    if len(q) == 4:
        return [[*q[:3], v[3]], *_presents(shapes, node, 4)]
    return [[*q[:2], _width(shapes, node) if fixed(v[2]) else None], *_presents(shapes, node, 4)]


def _presents(shapes: Shapes, node: ir.Node, place: int) -> Found:
    """The keys and values that it hands out, after the earlier ones of input `place`."""
    q, k, *others = _inputs(shapes, node)
    past = next(iter(others[place - 2 :]), None) or [0] * 4
    seen = (shapes.seen_shape(y) for y in node.outputs[1:3])
    return [
        [q[0], number(n[1]), past[2] + k[-2], number(n[3])] if k and len(n) == 4 else []
        for n in seen
    ]
