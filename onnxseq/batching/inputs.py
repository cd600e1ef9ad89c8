"""What one row holds of each of a model's inputs, and which inputs are made from the others."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxseq.analysis.dataflow import COMPARISONS, Dataflow
from onnxseq.analysis.roles import DATA, LENGTHS, MASK, POSITIONS, Role
from onnxseq.batching.cells import Shape
from onnxseq.errors import InputError
from onnxseq.model.signature import Signature


@dataclass(frozen=True, kw_only=True)
class Input(Role):
    """Without a `batch_axis`, a row is the whole input, and so rows run one by one."""

    shape: Shape  # of a row
    is_given: bool  # by the rows, or else made from `lead`
    lead: str | None = None  # the input whose steps a mask, say, describes
    capacity: int | None = None  # the number of steps, if the model fixes it
    unit_axes: tuple[int, ...] = ()  # of size 1, in a mask or lengths that we make
    no_negatives: bool = False  # onnxruntime would count a negative id from the table's end
    first_position: int = 0  # of positions that we make
    separator: int | None = None  # of types that we make: they are 1 after the lead's first such id

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.port.dtype)

    @property
    def has_steps(self) -> bool:
        return None in self.shape

    @property
    def time_symbol(self) -> object:
        sizes = [size for axis, size in enumerate(self.port.shape or ()) if axis != self.batch_axis]
        return next((size for size in sizes if not isinstance(size, int)), self.capacity)

    @property
    def takes_batches(self) -> bool:
        if self.port.ragged or self.batch_axis is None:
            return self.port.ragged
        return not self.port.shape or self.port.shape[self.batch_axis] != 1

    @property
    def is_marker(self) -> bool:
        return self.kind in (MASK, LENGTHS)

    @property
    def marks_their_padding(self) -> bool:
        """Whether rows may come padded, and say where through this input."""
        return self.is_marker and self.is_given

    @property
    def marks_our_padding(self) -> bool:
        """Whether padding that we add can be made known to the model through this input."""
        if self.kind == DATA:
            return self.padding is not None and len(self.shape) == 1
        return self.is_marker and not self.is_given

    def is_padding(self, values: np.ndarray) -> np.ndarray:
        test, value = self.padding_test
        return COMPARISONS[test](values, value)


def bind_inputs(
    model: onnx.ModelProto, roles: Sequence[Role], given: Mapping[str, int | None]
) -> list[Input]:
    """`roles` are from `roles_for_rows`, and the rows must give those that are `DATA`.

    `given` has each input that they give, with the rank of a row if that is known.
    """
    # Our own models check their ids, and one that adds to them may take negative ones.
    is_foreign = not Signature.of(model).built_here
    shifted = {x for node in model.graph.node if node.op_type in ("Add", "Sub") for x in node.input}
    inputs = []
    for role in roles:
        name = role.port.name
        is_ids = role.id_limit is not None or re.search(r"(^|_)ids$", name) is not None
        x = _input(role, name in given, given.get(name))
        if x.kind == POSITIONS and not x.is_given:
            x = replace(x, first_position=_first_position(Dataflow(model).tables_of(name)))
        inputs.append(replace(x, no_negatives=is_ids and is_foreign and name not in shifted))
    return _with_capacities(_with_leads(inputs))


def padded_inputs(inputs: Sequence[Input]) -> set[str]:
    """Those whose padding a mask, lengths or a padding id marks."""
    return {x.lead or x.name for x in inputs if x.marks_our_padding or (x.is_marker and x.lead)}


def _first_position(tables: Sequence[onnx.TensorProto]) -> int:
    """RoBERTa and its kin keep row 1 of the table for padding, as zeros, and count from 2."""
    if len(tables) != 1 or tables[0].data_location == onnx.TensorProto.EXTERNAL:
        return 0
    table = onnx.numpy_helper.to_array(tables[0])
    return 2 if [bool(row.any()) for row in table[:3]] == [True, False, True] else 0


def _input(role: Role, is_given: bool, rank: int | None) -> Input:
    port = role.port
    if port.dtype is None:
        raise InputError(f"input {port.name} is not a tensor, so no row can hold it")
    sizes = (None,) * (rank or 0) if port.shape is None else port.shape
    shape = [size if isinstance(size, int) else None for size in sizes]
    axis = role.batch_axis
    if port.ragged:
        shape[:1], axis = [None], 0
    elif rank == len(shape) or not shape:
        axis = None
    else:
        if axis is None:
            axis = shape.index(1) if 1 in shape[:2] else 0
        if shape.pop(axis) not in (None, 1):
            raise InputError(
                f"input {port.name} is {port}, with a fixed batch: export the model with a "
                "dynamic batch axis, or put a whole batch in each row"
            )
    units: tuple[int, ...] = ()
    if not is_given and axis is not None:
        units = tuple(1 + at for at, size in enumerate(shape) if size == 1)
        shape = [size for size in shape if size != 1]
    known = vars(replace(role, batch_axis=axis))
    return Input(**known, shape=tuple(shape), is_given=is_given, unit_axes=units)


def _with_leads(inputs: list[Input]) -> list[Input]:
    data = [x for x in inputs if x.kind == DATA and x.shape and x.batch_axis is not None]

    def with_lead(x: Input) -> Input:
        if x.kind != DATA and x.batch_axis is not None:
            lead = max(data, key=lambda other: _likeness(x, other), default=None)
            if lead and len(x.shape) == (0 if x.kind == LENGTHS else 1):
                return replace(x, lead=lead.name)
        if not x.is_given:
            raise InputError(f"the rows lack {x.name}, which cannot be made up")
        return x

    return [with_lead(x) for x in inputs]


def _likeness(x: Input, data: Input) -> tuple[bool, bool, int]:
    same_axis = x.time_symbol is not None and x.time_symbol == data.time_symbol
    return data.has_steps, same_axis, len(os.path.commonprefix([x.name, data.name]))  # noqa: RUF071


def _with_capacities(inputs: list[Input]) -> list[Input]:
    """Where the model fixes the steps but can be told of padding, a row may have fewer."""
    leads = {x.lead or x.name for x in inputs if x.marks_our_padding}
    fixed = {x.shape[:1] for x in inputs if x.name in leads and not x.has_steps}
    return [
        replace(x, shape=(None, *x.shape[1:]), capacity=x.shape[0])
        if x.shape[:1] in fixed and x.batch_axis is not None
        else x
        for x in inputs
    ]
