"""What each input of a model is for, going by what the graph does with it, and then by names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnxseq.analysis.dataflow import COMPARISONS, SHUT, Dataflow
from onnxseq.model.signature import Port, Signature, leaves

DATA, MASK, LENGTHS, TYPES, POSITIONS = "data", "mask", "lengths", "types", "positions"
COUNTS = "counts"  # lengths within each step, such as a sentence's words in a document

_BATCH_NAME = re.compile(r"batch|^(n|b|bs|rows)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|len|step|frame|token|sample|^[tls]$", re.IGNORECASE)
_RATE_NAME = re.compile(r"^sr$|sampl(e|ing)_?rate", re.IGNORECASE)
_CACHE_NAME = re.compile(r"past|cache", re.IGNORECASE)
_SAMPLE_RATE = 16000
_KINDS_BY_NAME = {TYPES: r"(type|segment)_ids$", POSITIONS: r"position_ids$"}
LENGTHS_NAME = re.compile(r"len(gth)?s?($|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    port: Port
    batch_axis: int | None
    kind: str = DATA
    id_limit: int | None = None  # the rows of the smallest table that it indexes
    #: What a mask, or ids from which the model makes one, hold at the padding.
    padding: float | None = None
    #: Whether it also shuts out other ids than `padding`, which is then only the likeliest.
    is_ambiguous: bool = False
    setting: int | None = None  # a value that suits a single number, such as a sample rate
    cache_axis: int | None = None  # of earlier steps' keys or values, which may be none
    values: np.ndarray | None = field(default=None, compare=False)  # of an example's real steps

    def time_axes(self) -> list[int]:
        """The dynamic axes other than the batch."""
        shape = self.port.shape or ()
        return [i for i, d in enumerate(shape) if not isinstance(d, int) and i != self.batch_axis]

    @property
    def grid(self) -> tuple[int, int]:
        """The axes of the batch and the steps, of an input that has a `padding`."""
        first, second = _grid(self.port)
        return (second, first) if self.batch_axis == second else (first, second)

    @property
    def real_value(self) -> int:
        """What a mask holds at real steps."""
        return int(not self.padding)

    @property
    def padding_test(self) -> tuple[str, float]:
        """The comparison that holds at the padding. A soft mask's other values are real."""
        assert self.padding is not None
        is_added = self.kind == MASK and self.padding <= SHUT
        return ("LessOrEqual", SHUT) if is_added else ("Equal", self.padding)

    def rows(self, array: np.ndarray) -> np.ndarray:
        """A view as `[batch, steps]`, of an input that has a `padding`."""
        moved = np.moveaxis(array, self.grid, (0, 1))
        return moved.squeeze(tuple(range(2, array.ndim)))

    def real(self, array: np.ndarray, steps: int | None = None) -> np.ndarray:
        """`bool[batch, steps]`: the positions that this input does not mark as padding."""
        if self.kind == LENGTHS:
            lengths = array.reshape(-1, 1)
            return np.arange(lengths.max(initial=0) if steps is None else steps) < lengths
        test, value = self.padding_test
        return ~COMPARISONS[test](self.rows(array), value)


def markers_among(roles: Sequence[Role]) -> list[Role]:
    """The inputs through which the caller marks the padding.

    Ids, or a second mask, may shut keys out for other reasons, so the most explicit ones count.
    """
    masks = [role for role in roles if role.kind == MASK]
    explicit = [role for role in roles if role.kind == LENGTHS]
    explicit += [role for role in masks if "mask" in role.port.name.lower()]
    return explicit or masks or [role for role in roles if role.padding is not None]


def roles_of(
    model: onnx.ModelProto, signature: Signature, flow: Dataflow | None = None
) -> list[Role]:
    flow = flow or Dataflow(model)
    ports = list(leaves(signature.inputs))
    roles = [Role(port, None, _kind_by_name(port), flow.id_limit(port.name)) for port in ports]
    if signature.built_here or any(port.ragged for port in ports):
        batches = {signature.tensors[p.lengths].shape for p in ports if p.ragged}
        return [
            replace(r, batch_axis=0) if r.port.ragged or (r.port.shape or ())[:1] in batches else r
            for r in roles
        ]
    roles = [_with_kind(role, ports, flow) for role in roles]
    batch = _batch_symbol(roles)
    roles = [replace(role, batch_axis=_batch_axis(role, batch, flow)) for role in roles]
    roles = [_with_cache(role, flow) for role in roles]
    has_batch = any(role.batch_axis is not None for role in roles)
    return [replace(r, batch_axis=1) if has_batch and _is_state(r) else r for r in roles]


def roles_for_rows(model: onnx.ModelProto) -> list[Role]:
    """For inputs that come row by row: `DATA` is what cannot be made up, and some input is."""
    roles = roles_of(model, Signature.of(model))
    data = [role for role in roles if role.kind in (DATA, COUNTS)]
    # In a product with a mask, either side looks like the mask.
    data = data or [r for r in roles if not re.search("mask|len", r.port.name.lower())] or roles
    return [replace(role, kind=DATA) if role in data else role for role in roles]


def fixed_batch(roles: Sequence[Role], flow: Dataflow) -> dict[str, int]:
    """In a model without a free batch: for each input that has one, the axis of 1 in its place."""
    axes = {role.port.name: _axis_of_one(role, flow) for role in roles}
    if any(role.port.ragged or _has_free_batch(role, axes[role.port.name]) for role in roles):
        return {}
    if any(axes[r.port.name] is None for r in roles if r.kind == DATA and r.time_axes()):
        return {}  # The rows would have to share it.
    found = {name: axis for name, axis in axes.items() if axis is not None}
    leading = (role for role in roles if role.port.name in found and role.kind != LENGTHS)
    return found if any(len(role.port.shape or ()) > 1 for role in leading) else {}


def _axis_of_one(role: Role, flow: Dataflow) -> int | None:
    """Any other single number is a setting, which the rows share."""
    shape = role.port.shape or ()
    if len(shape) < 2:
        return 0 if shape == (1,) and (role.kind == LENGTHS or role.id_limit) else None
    if shape[1] == 1 and (flow.is_time_major(role.port.name) or (shape[0] != 1 and shape[2:])):
        is_second = isinstance(shape[0], int) and len(shape) == 3  # as in a state
        is_second |= flow.is_time_major(role.port.name) or bool(_TIME_NAME.search(str(shape[0])))
        return 1 if is_second else None
    return 0 if shape[0] == 1 else None


def _has_free_batch(role: Role, axis_of_one: int | None) -> bool:
    shape = role.port.shape or ()
    is_named = any(isinstance(size, str) and "batch" in size.lower() for size in shape)
    return is_named or (role.batch_axis is not None and axis_of_one is None)


def _kind_by_name(port: Port) -> str:
    return next((k for k, name in _KINDS_BY_NAME.items() if re.search(name, port.name)), DATA)


def _with_kind(role: Role, ports: Sequence[Port], flow: Dataflow) -> Role:
    port, name = role.port, role.port.name
    if role.kind != DATA:
        return role
    if port.dtype is None or port.dtype.kind not in "biuf" or port.shape is None:
        return role
    if port.dtype.kind in "iu" and all(size == 1 for size in port.shape):
        usual = _SAMPLE_RATE if _RATE_NAME.search(name) else None
        role = replace(role, setting=flow.compared_with(name) or usual)
    if not port.shape:
        return role
    shape, is_whole = port.shape, port.dtype.kind in "iu"
    others = [other.shape or () for other in ports if other is not port]
    is_vector = all(size == 1 for size in shape[1:])
    if is_vector and is_whole and len(shape) == 1 and LENGTHS_NAME.search(name):
        return replace(role, kind=LENGTHS)
    if role.id_limit is None and port.dtype.kind != "b" and flow.counts_steps(name):
        if is_vector and not _TIME_NAME.search(str(shape[0])):
            return replace(role, kind=LENGTHS)
        if not is_vector and is_whole and any(len(other) > len(shape) for other in others):
            return replace(role, kind=COUNTS)
    if len(axes := _grid(port)) != 2:
        return role
    is_named = "mask" in name.lower()
    if role.id_limit is not None and not is_named:
        shut = flow.shut_ids(name)
        # 0 pads most vocabularies. Where 1 is shut too, it may be either, as RoBERTa pads with 1.
        is_clear = len(shut) <= 1 or (shut[0] == 0 and shut[1] > 1)
        return replace(role, padding=min(shut, default=None), is_ambiguous=not is_clear)
    # A gate on features is used as a mask is, but has no steps.
    sizes = [shape[axis] for axis in axes]
    has_steps = not any(isinstance(size, int) for size in sizes)
    has_steps |= any(list(other[:2]) == sizes for other in others)
    padding = flow.mask_padding(name, port.dtype.kind == "f") if has_steps or is_named else None
    if padding is None and is_named:
        padding = int("pad" in name.lower())
    return role if padding is None else replace(role, kind=MASK, padding=padding)


def _with_cache(role: Role, flow: Dataflow) -> Role:
    """Two inputs that are merely joined, as a prefix is, have fewer axes than keys by head."""
    rank = len(role.port.shape or ())
    axis = (
        flow.cache_axis(role.port.name, rank)
        if rank == 4 or _CACHE_NAME.search(role.port.name)
        else None
    )
    return replace(role, cache_axis=axis) if [axis] == role.time_axes() else role


def _is_state(role: Role) -> bool:
    """`[layers, ?, features]`, beside another input that has a batch."""
    sizes = role.port.shape or ()
    is_unnamed = len(sizes) == 3 and not _TIME_NAME.search(str(sizes[1]))
    return role.batch_axis is None and role.time_axes() == [1] and is_unnamed


def _grid(port: Port) -> list[int]:
    """The axes that can be the batch and the steps. A mask may have more, of size 1."""
    shape = port.shape or ()
    return [i for i, size in enumerate(shape) if size != 1 or i == 0 or len(shape) == 2]


def _batch_symbol(roles: Sequence[Role]) -> str | None:
    symbols = [d for role in roles for d in role.port.shape or () if isinstance(d, str)]
    candidates = [
        *(role.port.shape[0] for role in roles if role.kind == LENGTHS and role.port.shape),
        *(symbol for symbol in symbols if _BATCH_NAME.search(symbol)),
    ]
    return next((symbol for symbol in candidates if isinstance(symbol, str)), None)


def _batch_axis(role: Role, batch: str | None, flow: Dataflow) -> int | None:
    shape = role.port.shape or ()
    if batch is not None and batch in shape:
        return shape.index(batch)
    axis = 1 if flow.is_time_major(role.port.name) else 0
    if axis >= len(shape) or isinstance(size := shape[axis], int):
        return None
    return None if size is not None and _TIME_NAME.search(size) else axis
