"""Reshaping while sizes stay dynamic, for layers whose meaning depends on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import Dim, Op, dims, reshape, shaped, vector
from onnxseq.nn.flow import Flow, Refusal
from onnxseq.nn.scope import FixSizes, Scope


def product(sizes: Iterable[Any]) -> Dim:
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    free = [size for size in sizes if not isinstance(size, int)]
    return free[0] if fixed == 1 and len(free) == 1 else math.prod(free, start=fixed)


def in_example(scope: Scope, dim: Dim) -> int | None:
    """What a size is for the example inputs, if its formula is known."""
    size = dim if isinstance(dim, int) else dim.evaluate(scope.example_sizes)
    return size if isinstance(size, int) else None


def symbols(*sizes: Dim) -> frozenset[str]:
    return frozenset(s for dim in sizes if not isinstance(dim, int) for s in dim.free_symbols())


def fix(scope: Scope, *sizes: Dim) -> None:
    """Has the graph built again, with the input sizes that decide these as in the example."""
    if free := symbols(*sizes) & frozenset(scope.free_sizes):
        raise FixSizes(free)


def keep_ample(scope: Scope, *sizes: Dim) -> None:
    """Has inputs generated no smaller than the example, which is known to fit."""
    for symbol in symbols(*sizes) & frozenset(scope.free_sizes):
        scope.ample_sizes[symbol] = max(scope.ample_sizes[symbol], scope.free_sizes[symbol])


def count(op: Op, value: ir.Value, start: int = 0, end: int | None = None) -> ir.Value:
    """The product of the sizes of some axes, as `int64[1]`."""
    sizes = op.Shape(value, start=start, end=len(dims(value)) if end is None else end)
    return shaped(op.ReduceProd(vector(op, sizes, 1), keepdims=1), [1])


def merge(op: Op, value: ir.Value, start: int, end: int) -> ir.Value:
    """Makes the axes from `start` to before `end` one."""
    if end - start == 1:
        return value
    known = dims(value)
    before, after = op.Shape(value, end=start), op.Shape(value, start=end)
    shape = vector(op, before, count(op, value, start, end), after)
    return reshape(op, value, shape, [*known[:start], product(known[start:end]), *known[end:]])


def unmerge(op: Op, value: ir.Value, like: ir.Value, start: int, end: int) -> ir.Value:
    """Undoes `merge(like, start, end)` on a result that has kept the axes up to that one."""
    if end - start == 1:
        return value
    shape = vector(op, op.Shape(like, end=end), op.Shape(value, start=start + 1))
    return reshape(op, value, shape, [*dims(like)[:end], *dims(value)[start + 1 :]])


def with_axis(op: Op, x: Flow, axis: int) -> Flow:
    known, position = dims(x.value), axis + x.stacked
    known.insert(position, 1)
    return x.holding(shaped(op.Unsqueeze(x.value, [position]), known))


def without_axis(op: Op, x: Flow, axis: int) -> Flow:
    known, position = dims(x.value), axis + x.stacked
    del known[position]
    return x.holding(shaped(op.Squeeze(x.value, [position]), known))


def moved(op: Op, value: ir.Value, source: int, target: int) -> ir.Value:
    order = list(range(len(dims(value))))
    order.insert(target, order.pop(source))
    return transposed(op, value, order)


def transposed(op: Op, value: ir.Value, order: list[int]) -> ir.Value:
    if order == sorted(order):
        return value
    return shaped(op.Transpose(value, perm=order), [dims(value)[axis] for axis in order])


def rows(scope: Scope, x: Flow, axes: int) -> Flow:
    """`x` with its first `axes` axes made one."""
    value = merge(scope.op, x.value, x.stacked, x.stacked + axes)
    if x.lengths is None or product(x.shape[1:axes]) == 1:
        return x.holding(value)
    lengths = scope.op.Mul(x.lengths, count(scope.op, x.value, 1, axes))
    return Flow(value, shaped(lengths, dims(x.lengths)))


def reshaped(scope: Scope, x: Flow, keep: int, target: Sequence[int]) -> Flow:
    """`x` with all but its first `keep` axes in the shape `target`, which may hold one -1."""
    op, start, tail = scope.op, x.stacked + keep, x.shape[keep:]
    block, inferred = math.prod(size for size in target if size != -1), -1 in target
    if min(target) < -1 or not 0 < block < 2**48 or list(target).count(-1) > 1:
        raise Refusal(f"expected positive sizes and at most one -1, got {list(target)}")
    static = math.prod(size for size in tail if isinstance(size, int))
    free = [size for size in tail if not isinstance(size, int)]
    expected = f"{'a multiple of ' * inferred}{block} elements"
    fits = static % block == 0 if inferred else static == block and not free
    if not fits and not free:
        raise Refusal(f"expected {expected}, got {static}")
    if not fits and inferred:
        fix(scope, free[-1])  # One at a time, so that the leading sizes stay dynamic.
    elif not fits:
        fix(scope, *free)

    lengths, value, total = x.lengths, x.value, count(op, x.value, start)
    if lengths is not None and keep == 0:
        fix(scope, *tail[1:])
        if target[0] != -1 or not fits:
            raise Refusal("cannot regroup the steps of a sequence inside VariableLength")
        if static != block or len(free) > 1:
            per_step = op.Div(count(op, value, 1), block)
            lengths = shaped(op.Mul(lengths, per_step), dims(lengths))
    if not fits:
        wrong = op.Not(op.Equal(op.Mod(total, block), 0) if inferred else op.Equal(total, block))
        value = checks.guard_tensor(op, value, wrong, scope.label, expected)
    rest = product([static // block, *free]) if fits else product(tail) // block
    sizes = (op.Div(total, block) if size == -1 else size for size in target)
    known = [*dims(value)[:start], *(rest if size == -1 else size for size in target)]
    shape = vector(op, op.Shape(value, end=start), *sizes)
    return Flow(reshape(op, value, shape, known), lengths, x.stacked)
