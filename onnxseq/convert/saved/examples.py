"""Example inputs, in which a list is a table until a VariableLength asks for it as a batch."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from onnxseq.errors import Error
from onnxseq.model.signature import MAX_TABLE_DEPTH
from onnxseq.nn.flow import Flow, Flows
from onnxseq.ragged import Ragged, as_array

Place = tuple[int, ...]


class WantsBatch(Exception):
    """Asks for a new build in which the input table at `place` is a ragged batch."""

    def __init__(self, place: Place) -> None:
        self.place = place


def read(arg: Any, batches: Collection[Place], nested_arrays: bool, place: Place = (0,)) -> Any:
    """With `nested_arrays`, lists of lists of numbers are arrays and not tables."""
    if len(place) > MAX_TABLE_DEPTH:
        raise Error(f"example inputs nest more than {MAX_TABLE_DEPTH} deep")
    if not isinstance(arg, list | tuple):
        return arg
    if place in batches:
        return Ragged.from_sequences(list(arg))
    if isinstance(arg, list) and arg:
        first = arg[0]
        for _ in range(MAX_TABLE_DEPTH * nested_arrays):
            first = first[0] if isinstance(first, list) and first else first
        if isinstance(first, int | float | np.number):
            return as_array(arg, "an example input")
    return tuple(read(entry, batches, nested_arrays, (*place, i)) for i, entry in enumerate(arg))


def tables_of(x: Flows, place: Place = (0,)) -> dict[tuple[int, ...], Place]:
    """The place of each table in the input, by the ids of its entries."""
    if isinstance(x, Flow):
        return {}
    found = {tuple(map(id, x)): place}
    for index, entry in enumerate(x):
        found |= tables_of(entry, (*place, index))
    return found
