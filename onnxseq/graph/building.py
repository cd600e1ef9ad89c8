"""Small helpers for building graphs out of standard operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 21
IR_VERSION = 10
SHORTCUT = "onnxseq shortcut"
TO_THE_END = np.iinfo(np.int64).max

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL

# onnxscript's OpBuilder, whose methods are made up as they are called.
Op = Any
Dim = int | ir.SymbolicDim


def dims(value: ir.Value) -> list[Dim]:
    assert value.shape is not None, f"the rank of {value.name} is unknown"
    return list(value.shape)


def rank(value: ir.Value) -> int:
    return len(dims(value))


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None, f"the type of {value.name} is unknown"
    return value.dtype


def shaped(value: ir.Value, shape: Iterable[Dim | str | None]) -> ir.Value:
    """Records a shape that inference cannot see. None is a size only known at run time."""
    value.shape = ir.Shape(shape)
    return value


def typed(value: ir.Value, dtype: ir.DataType, *shape: Dim | str | None) -> ir.Value:
    """The same, with its type."""
    value.dtype = dtype
    return shaped(value, shape)


def constant(op: Op, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
    return op.Constant(value=ir.tensor(np.asarray(data, dtype.numpy() if dtype else None)))


def cast(op: Op, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def size(op: Op, x: ir.Value, axis: int = 0) -> ir.Value:
    """The size of one axis, as `int64[1]`."""
    return op.Shape(x, start=axis, end=axis + 1) if axis != -1 else op.Shape(x, start=-1)


def vector(op: Op, *parts: ir.Value | int) -> ir.Value:
    """Joins numbers and `int64` vectors, usually into a shape."""
    if all(isinstance(part, int) for part in parts):
        return constant(op, parts, INT64)
    return op.Concat(
        *(constant(op, [p], INT64) if isinstance(p, int) else p for p in parts), axis=0
    )


def reshape(op: Op, x: ir.Value, shape: ir.Value, known: Sequence[Dim | None]) -> ir.Value:
    return shaped(op.Reshape(x, shape, allowzero=1), known)


def full(op: Op, shape: ir.Value, fill: Any, dtype: ir.DataType) -> ir.Value:
    return op.ConstantOfShape(shape, value=ir.tensor(np.array([fill], dtype.numpy())))


def count_to(op: Op, stop: ir.Value) -> ir.Value:
    """0, 1, ... up to `stop`, which is `int64[1]`."""
    return shaped(op.Range(0, op.Squeeze(stop), 1), [None])


def largest(op: Op, counts: ir.Value, floor: int = 0) -> ir.Value:
    """The largest of `floor` and a vector that may be empty, as `int64[1]`."""
    return op.ReduceMax(vector(op, counts, floor), keepdims=1)


def along_rows(op: Op, column: ir.Value, like: ir.Value) -> ir.Value:
    """Appends axes of 1 to `column`, so that it broadcasts over the leading axes of `like`."""
    axes = list(range(rank(column), rank(like)))
    return op.Unsqueeze(column, axes) if axes else column


def merge_leading(op: Op, x: ir.Value) -> ir.Value:
    """`[a, b, ...]` as `[a * b, ...]`, which -1 cannot express for an empty tensor."""
    shape = vector(op, op.Mul(size(op, x, 0), size(op, x, 1)), op.Shape(x, start=2))
    return reshape(op, x, shape, [None, *dims(x)[2:]])


def take_or_zero(op: Op, x: ir.Value, indices: ir.Value) -> ir.Value:
    """Rows of `x`, where index -1 gives a row of zeros."""
    zeros = full(op, vector(op, 1, op.Shape(x, start=1)), 0, dtype_of(x))
    taken = op.Gather(op.Concat(x, zeros, axis=0), indices)
    return shaped(taken, [*dims(indices), *dims(x)[1:]])


def subgraph(
    op: Op, trace: Callable[..., Sequence[ir.Value]], inputs: Sequence[ir.Value] = ()
) -> ir.Graph:
    """The graph that `trace(its own builder, *inputs)` builds. It may use outer values."""
    imports = dict(op.builder.graph.opset_imports)
    graph = ir.Graph(inputs, [], nodes=[], name="subgraph", opset_imports=imports)
    graph.outputs.extend(trace(type(op.builder)(graph, parent=op.builder).op, *inputs))
    return graph


def shortcut(
    op: Op,
    condition: ir.Value,
    quick: Callable[[Op], Sequence[ir.Value]],
    general: Callable[[Op], Sequence[ir.Value]],
) -> list[ir.Value]:
    """An If whose `general` branch is always right. Each gets the builder of its own graph."""

    first, second = subgraph(op, quick), subgraph(op, general)
    first.name = SHORTCUT
    results = op.If(condition, then_branch=first, else_branch=second, _outputs=len(first.outputs))
    results = [results] if isinstance(results, ir.Value) else list(results)
    for result, output in zip(results, first.outputs, strict=True):
        result.type = output.type
    return results


def zeros_like(op: Op, x: ir.Value) -> ir.Value:
    zeros = op.Expand(constant(op, 0, dtype_of(x)), op.Shape(x))
    zeros.shape = x.shape
    return zeros


def reshape_like(op: Op, x: ir.Value, like: ir.Value) -> ir.Value:
    return reshape(op, x, op.Shape(like), dims(like))


def transposed(op: Op, x: ir.Value) -> ir.Value:
    """`x` with its last two axes swapped."""
    return op.Transpose(x, perm=[*range(rank(x) - 2), rank(x) - 1, rank(x) - 2])


def scatter_add(
    op: Op, rows: ir.Value, indices: ir.Value, into: ir.Value, axis: int = 0
) -> ir.Value:
    """Adds entry `i` of `rows`, along `axis`, at `indices[i]`.

    ScatterND would be shorter, but onnxruntime's threads race on a repeated index.
    """
    later = list(range(1, rank(rows) - axis))
    everywhere = op.Expand(op.Unsqueeze(indices, later) if later else indices, op.Shape(rows))
    return op.ScatterElements(into, everywhere, rows, axis=axis, reduction="add")
