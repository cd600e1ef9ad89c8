"""Arrow's nested lists as numpy arrays, and back. pyarrow is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxseq.errors import InputError
from onnxseq.extras import require


class Unnested(NamedTuple):
    levels: list[np.ndarray]  # the length of each list, outermost first; 0 for a null
    leaves: np.ndarray
    nulls: dict[int, np.ndarray]  # positions, by depth; the leaves are the deepest

    def rows_of(self, depth: int, positions: np.ndarray) -> np.ndarray:
        """The rows that hold these entries of one depth."""
        for lengths in reversed(self.levels[:depth]):
            positions = np.searchsorted(np.cumsum(lengths), positions, "right")
        return positions


def import_arrow(purpose: str = "Arrow data") -> Any:
    return require("pyarrow", "arrow", purpose)


def is_arrow(value: Any) -> bool:
    return type(value).__module__.startswith("pyarrow")


def unnest(column: Any) -> Unnested:
    """Numbers in one chunk without nulls are not copied."""
    pa = import_arrow()
    array = _one_array(pa, column)
    levels: list[np.ndarray] = []
    nulls = {}
    while True:
        shape = None
        if isinstance(array.type, pa.FixedShapeTensorType):
            if (order := array.type.permutation) and order != sorted(order):
                raise InputError("expected tensors in row-major order, got permuted ones")
            shape = array.type.shape
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if pa.types.is_run_end_encoded(array.type):
            array = _without_runs(array)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if array.null_count:
            missing = array.is_null().to_numpy(zero_copy_only=False)
            nulls[len(levels)] = np.flatnonzero(missing)
        if not hasattr(array.type, "value_type"):
            return Unnested(levels, _leaves(pa, array), nulls)
        lengths = _lengths(pa, array)
        if shape:
            lengths = np.where(lengths, shape[0], 0)
        for size in shape[1:] if shape else ():
            levels.append(lengths)
            lengths = np.full(lengths.sum(), size)
        levels.append(lengths)
        array = array.flatten()


def to_numpy(column: Any, *, ragged: bool) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, ...]`, or if `ragged` then `[total steps, ...]`, and the rows' lengths."""
    nested = unnest(column)
    if nested.nulls:
        row = min(nested.rows_of(depth, at[:1])[0] for depth, at in nested.nulls.items())
        raise InputError(f"expected no nulls, but row {row} has one")
    if ragged and not nested.levels:
        raise InputError(f"expected a column of lists, got one of {nested.leaves.dtype}")
    declared = _declared_sizes(column)
    shape = []
    for depth, lengths in list(enumerate(nested.levels))[ragged:]:
        size = lengths[0] if len(lengths) else declared.get(depth, 0)
        if len(other := np.flatnonzero(lengths != size)):
            raise InputError(
                f"expected {'steps' if ragged else 'rows'} of one shape, but row "
                f"{nested.rows_of(depth, other[:1])[0]} has a list of {lengths[other[0]]} "
                f"where the first has {size}"
            )
        shape.append(size)
    count = len(nested.levels[ragged]) if shape else len(nested.leaves)
    return nested.leaves.reshape(count, *shape), nested.levels[0] if ragged else np.empty(0)


def from_numpy(values: np.ndarray, levels: Sequence[np.ndarray] = ()) -> Any:
    """`values`, `[entries, ...]`, as fixed-size lists inside lists of the lengths in `levels`."""
    pa = import_arrow()
    array = _flat_array(pa, values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind, count = pa.list_(array.type, values.shape[axis]), math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    for lengths in reversed(levels):
        large = len(array) >= 2**31
        offsets = np.zeros(len(lengths) + 1, np.int64 if large else np.int32)
        np.cumsum(lengths, out=offsets[1:])
        kind = (pa.large_list if large else pa.list_)(array.type)
        buffers = [None, pa.py_buffer(offsets)]
        array = pa.Array.from_buffers(kind, len(lengths), buffers, children=[array])
    return array


def _one_array(pa: Any, column: Any) -> Any:
    if isinstance(column, pa.Array):
        return column
    if hasattr(column, "column_names"):
        raise InputError("expected one Arrow column, got a table: pass table[name]")
    if not isinstance(column, pa.ChunkedArray):
        if hasattr(column, "__arrow_c_array__"):
            return pa.array(column)
        if not hasattr(column, "__arrow_c_stream__"):
            raise InputError(f"expected an Arrow array, got {type(column).__name__}")
        column = pa.chunked_array(column)
    filled = [chunk for chunk in column.chunks if len(chunk)]
    if len(filled) < 2:
        return filled[0] if filled else pa.nulls(0, column.type)
    try:
        return pa.concat_arrays(filled)
    except pa.ArrowInvalid as error:
        raise InputError(f"the column's chunks do not fit in one array: {error}") from None


def _without_runs(array: Any) -> Any:
    """Arrow's own decoder does not take every type of value."""
    ends, at = array.run_ends.to_numpy(), np.arange(array.offset, array.offset + len(array))
    return array.values.take(np.searchsorted(ends, at, "right"))


def _lengths(pa: Any, array: Any) -> np.ndarray:
    if not array.null_count and pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size, np.int64)
    lengths = array.value_lengths()
    return _leaves(pa, lengths).astype(np.int64)


def _declared_sizes(column: Any) -> dict[int, int]:
    """By depth. They give an empty column its shape."""
    sizes: list[int] = []
    kind = getattr(column, "type", None)
    while hasattr(kind, "value_type"):
        if not hasattr(kind, "run_end_type"):
            sizes += getattr(kind, "shape", None) or [getattr(kind, "list_size", 0)]
        kind = getattr(kind, "value_type", None)
    return dict(enumerate(sizes))


def _leaves(pa: Any, array: Any) -> np.ndarray:
    kind, types = array.type, pa.types
    if types.is_null(kind):
        return np.zeros(len(array))
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return np.array(array.to_pylist(), object)
    if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise InputError(f"expected numbers or text, or lists of them, got {kind}")
    if array.null_count:  # numpy would make floats of integers.
        array = array.fill_null(pa.scalar(False if types.is_boolean(kind) else 0).cast(kind))
    if types.is_boolean(kind) or not len(array):
        return array.to_numpy(zero_copy_only=False)
    # `to_numpy` would import pandas.
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    memory, dtype = memoryview(array.buffers()[1]).toreadonly(), f"{letter}{kind.byte_width}"
    return np.frombuffer(memory, dtype, len(array), array.offset * kind.byte_width)


def _flat_array(pa: Any, flat: np.ndarray) -> Any:
    try:
        if flat.dtype.kind not in "iuf":
            return pa.array(flat, pa.string() if flat.dtype.kind in "OU" else None)
        flat = np.ascontiguousarray(flat, flat.dtype.newbyteorder("="))
        kind = pa.from_numpy_dtype(flat.dtype)
        return pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)])
    except pa.ArrowException as error:
        raise InputError(f"Arrow cannot hold these values of {flat.dtype}: {error}") from None
