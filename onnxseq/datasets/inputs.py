"""Which column each of a model's inputs comes from, and what a row of it looks like."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxseq.analysis.roles import Role, roles_of
from onnxseq.datasets.cells import Shape
from onnxseq.datasets.chunks import Chunk
from onnxseq.errors import InputError
from onnxseq.model.signature import Port, Signature

DATA, MASK, LENGTHS, TYPES, POSITIONS = "data", "mask", "lengths", "types", "positions"


@dataclass(frozen=True)
class Input:
    port: Port
    dtype: np.dtype
    kind: str
    column: str | None  # None if it comes from the tokenizer, or is made from `lead`
    shape: Shape
    batch_axis: int | None  # None if a row is the whole input, so that rows run one by one
    lead: str | None = None  # the input whose steps a mask, say, describes
    capacity: int | None = None  # the number of steps, if the model fixes it
    padding: float | None = None  # what the model expects there, if it cares
    unit_axes: tuple[int, ...] = ()  # of size 1, in a mask or lengths that we make
    id_limit: int | None = None
    no_negatives: bool = False  # onnxruntime would count a negative id from the table's end

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def has_steps(self) -> bool:
        return None in self.shape

    @property
    def takes_batches(self) -> bool:
        if self.port.ragged or self.batch_axis is None:
            return self.port.ragged
        return not self.port.shape or self.port.shape[self.batch_axis] != 1

    @property
    def marks_padding(self) -> bool:
        """Whether padding that we add can be made known to the model through this input."""
        if self.kind == DATA:
            return self.padding is not None and len(self.shape) == 1
        return self.kind in (MASK, LENGTHS) and self.column is None


def bind_inputs(
    model: onnx.ModelProto,
    signature: Signature,
    sample: Chunk,
    columns: Mapping[str, str],
    tokenized: bool,
) -> list[Input]:
    """`sample` is the first rows, which show what columns there are and how deep they nest."""
    roles = roles_of(model, signature)
    kinds = {role.port.name: _kind(role) for role in roles}
    data = [name for name, kind in kinds.items() if kind == DATA]
    if not data:  # In a product with a mask, either side looks like the mask.
        data = [name for name in kinds if not re.search("mask|len", name.lower())] or list(kinds)
        kinds |= dict.fromkeys(data, DATA)
    token_input = _token_input(roles, data) if tokenized else None
    names, bare = sample.names(), len(data) == 1 and sample.has_bare_rows()
    # A model that adds to its ids may take negative ones.
    shifted = {x for node in model.graph.node if node.op_type in ("Add", "Sub") for x in node.input}
    inputs = []
    for role in roles:
        name, kind = role.port.name, kinds[role.port.name]
        column: str | None = columns.get(name, name)
        if name == token_input or (
            kind != DATA and name not in columns and (tokenized or name not in names)
        ):
            column = None
        is_bare = bare and kind == DATA and name not in columns
        if column is not None and not is_bare:
            expect_column(sample, column, name)
        depth = sample.depth(column, is_bare) if column and len(sample) else None
        is_ids = role.id_limit is not None or re.search(r"(^|_)ids$", name) is not None
        inputs.append(
            replace(
                _input(role, kind, column, depth),
                no_negatives=is_ids and not signature.built_here and name not in shifted,
            )
        )
    return _tie(inputs, sample)


def expect_column(sample: Chunk, column: str, name: str) -> None:
    names = sample.names()
    if column not in names and (names or len(sample)):
        raise InputError(
            f"{sample.path} lacks column {column}. It has: {', '.join(names) or 'no names'}. "
            f"Name the one to use with --column {name}=COLUMN"
            + (", or read text with --tokenizer" if "text" in names and name != "text" else "")
        )


def _kind(role: Role) -> str:
    if re.search(r"(type|segment)_ids$", role.port.name):
        return TYPES
    if role.port.name.endswith("position_ids"):
        return POSITIONS
    return role.kind if role.kind in (MASK, LENGTHS) else DATA


def _token_input(roles: Sequence[Role], data: Sequence[str]) -> str:
    ports = [role.port for role in roles if role.port.name in data]
    ids = [p.name for p in ports if p.dtype and p.dtype.kind in "iu" and _may_hold_ids(p)]
    if "input_ids" in ids or len(ids) == 1:
        return "input_ids" if "input_ids" in ids else ids[0]
    takes = ", ".join(f"{port.name} ({port})" for port in ports)
    raise InputError(f"--tokenizer needs a model with one input of token ids, but it takes {takes}")


def _may_hold_ids(port: Port) -> bool:
    return len(port.shape or ()) in ((1,) if port.ragged else (1, 2))


def _input(role: Role, kind: str, column: str | None, depth: int | None) -> Input:
    port = role.port
    if port.dtype is None:
        raise InputError(f"input {port.name} is not a tensor, so no column can hold it")
    sizes = (None,) * (depth or 0) if port.shape is None else port.shape
    shape = [size if isinstance(size, int) else None for size in sizes]
    axis = role.batch_axis
    if port.ragged:
        shape[:1], axis = [None], 0
    elif depth == len(shape) or not shape or (column is None and kind == DATA and len(shape) == 1):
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
    if kind != DATA and column is None and axis is not None:
        units = tuple(1 + at for at, size in enumerate(shape) if size == 1)
        shape = [size for size in shape if size != 1]
    x = Input(port, port.dtype, kind, column, tuple(shape), axis)
    return replace(x, padding=role.padding, unit_axes=units, id_limit=role.id_limit)


def _tie(inputs: list[Input], sample: Chunk) -> list[Input]:
    """Gives each mask and the like its lead, and a lead with fixed steps its capacity."""
    data = [x for x in inputs if x.kind == DATA and x.shape and x.batch_axis is not None]
    tied = {x.name: x for x in inputs}
    for x in (x for x in inputs if x.kind != DATA):
        lead = max(data, key=lambda d: _likeness(x, d), default=None)
        fits = len(x.shape) == (x.kind != LENGTHS) and x.batch_axis is not None
        if lead is not None and fits:
            tied[x.name] = replace(x, lead=lead.name)
        elif x.column is None:
            raise InputError(f"{sample.path} lacks column {x.name}, which cannot be made up")
    for marker in [x for x in tied.values() if x.marks_padding]:
        lead = tied[marker.lead or marker.name]
        if not lead.has_steps:
            for name, x in tied.items():
                if x.shape[:1] == lead.shape[:1] and x.batch_axis is not None:
                    tied[name] = replace(x, shape=(None, *x.shape[1:]), capacity=x.shape[0])
    return list(tied.values())


def padded_inputs(inputs: Sequence[Input]) -> set[str]:
    """Those whose padding a mask, lengths or a padding id marks."""
    markers = (x for x in inputs if x.marks_padding or (x.kind in (MASK, LENGTHS) and x.lead))
    return {x.lead or x.name for x in markers}


def time_symbol(x: Input) -> object:
    sizes = [size for axis, size in enumerate(x.port.shape or ()) if axis != x.batch_axis]
    return next((size for size in sizes if not isinstance(size, int)), x.capacity)


def _likeness(x: Input, data: Input) -> tuple[bool, bool, int]:
    same_axis = time_symbol(x) is not None and time_symbol(x) == time_symbol(data)
    return data.has_steps, same_axis, len(os.path.commonprefix([x.name, data.name]))  # noqa: RUF071
