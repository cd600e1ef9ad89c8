"""Reads ranks, types and structure from the example inputs of `export`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxseq.errors import Error, InputError
from onnxseq.graph.definition import ANY_TYPE
from onnxseq.model.signature import MAX_TABLE_DEPTH
from onnxseq.ragged import Ragged, as_array

Example = np.ndarray | Ragged | tuple["Example", ...]


def readings(args: tuple[Any, ...] | None) -> Iterator[tuple[Example, ...] | Error]:
    """What `args` may mean, the likeliest first.

    A list of sequences is a ragged batch. Where the layers cannot take one, a list of arrays is a
    table, and nested lists of numbers are one array.
    """
    if not isinstance(args, tuple):
        raise Error(
            f"expected the example inputs as a tuple, such as (x,), got {type(args).__name__}"
        )
    for as_batches in (True, False):
        try:
            yield tuple(_read(arg, as_batches, 1) for arg in args)
        except InputError as error:
            yield error


def _read(arg: Any, as_batches: bool, depth: int) -> Example:
    if depth > MAX_TABLE_DEPTH:
        raise Error(f"example inputs nest more than {MAX_TABLE_DEPTH} deep")
    if isinstance(arg, list) and any(map(_is_table_entry, arg)):
        arg = tuple(arg)
    elif isinstance(arg, list) and arg and (isinstance(arg[0], list) or np.ndim(arg[0])):
        if as_batches:
            arg = Ragged.from_sequences(arg)
        elif not isinstance(arg[0], list):
            arg = tuple(arg)
    if isinstance(arg, tuple):
        return tuple(_read(entry, as_batches, depth + 1) for entry in arg)
    example = arg if isinstance(arg, Ragged) else as_array(arg, "an example input")
    dtype = example.values.dtype if isinstance(example, Ragged) else example.dtype
    if dtype.name not in ANY_TYPE:
        raise InputError(f"expected example inputs of type {', '.join(ANY_TYPE)}, got {dtype}")
    return example


def _is_table_entry(entry: Any) -> bool:
    """Whether `entry` is itself a batch or a table, and so cannot be a sequence."""
    if isinstance(entry, list):
        return any(isinstance(item, np.ndarray | Ragged) for item in entry)
    return isinstance(entry, tuple | Ragged)
