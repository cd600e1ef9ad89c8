"""What each input of a model is for, going by what the graph does with it, and then by names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxseq.analysis.dataflow import Dataflow
from onnxseq.model.signature import Port, Signature, leaves

_BATCH_NAME = re.compile(r"batch|^(n|b|bs|rows)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|len|step|frame|token|sample|^[tls]$", re.IGNORECASE)
LENGTHS_NAME = re.compile(r"len(gth)?s?($|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    port: Port
    batch_axis: int | None
    #: Or "mask", "lengths", or "counts": lengths within each step, such as a sentence's words.
    kind: str = "data"
    id_limit: int | None = None  # the rows of the smallest table that it indexes
    #: What a mask, or ids from which the model makes one, hold at the padding.
    padding: float | None = None

    def time_axes(self) -> list[int]:
        """The dynamic axes other than the batch."""
        shape = self.port.shape or ()
        return [i for i, d in enumerate(shape) if not isinstance(d, int) and i != self.batch_axis]

    def rows(self, array: np.ndarray) -> np.ndarray:
        """A view as `[batch, steps]`, of an input that has a `padding`."""
        first, second = _grid(self.port)
        view = array.squeeze(tuple(i for i in range(array.ndim) if i not in (first, second)))
        return view.T if self.batch_axis == second else view


def roles_of(model: onnx.ModelProto, signature: Signature) -> list[Role]:
    flow = Dataflow(model)
    ports = list(leaves(signature.inputs))
    roles = [Role(port, None, id_limit=flow.id_limit(port.name)) for port in ports]
    if signature.built_here or any(port.ragged for port in ports):
        batches = {signature.tensors[p.lengths].shape for p in ports if p.ragged}
        return [
            replace(r, batch_axis=0) if r.port.ragged or (r.port.shape or ())[:1] in batches else r
            for r in roles
        ]
    roles = [_with_kind(role, ports, flow) for role in roles]
    batch = _batch_symbol(roles)
    return [replace(role, batch_axis=_batch_axis(role, batch, flow)) for role in roles]


def _with_kind(role: Role, ports: Sequence[Port], flow: Dataflow) -> Role:
    port, name = role.port, role.port.name
    if port.dtype is None or port.dtype.kind not in "biuf" or not port.shape:
        return role
    shape, is_whole = port.shape, port.dtype.kind in "iu"
    others = [other.shape or () for other in ports if other is not port]
    is_vector = all(size == 1 for size in shape[1:])
    if is_vector and is_whole and len(shape) == 1 and LENGTHS_NAME.search(name):
        return replace(role, kind="lengths")
    if role.id_limit is None and port.dtype.kind != "b" and flow.counts_steps(name):
        if is_vector and not _TIME_NAME.search(str(shape[0])):
            return replace(role, kind="lengths")
        if not is_vector and is_whole and any(len(other) > len(shape) for other in others):
            return replace(role, kind="counts")
    if len(axes := _grid(port)) != 2:
        return role
    is_named = "mask" in name.lower()
    if role.id_limit is not None and not is_named:
        return replace(role, padding=flow.padding_id(name))
    # A gate on features is used as a mask is, but has no steps.
    sizes = [shape[axis] for axis in axes]
    has_steps = not any(isinstance(size, int) for size in sizes)
    has_steps |= any(list(other[:2]) == sizes for other in others)
    padding = flow.mask_padding(name, port.dtype.kind == "f") if has_steps or is_named else None
    if padding is None and is_named:
        padding = int("pad" in name.lower())
    return role if padding is None else replace(role, kind="mask", padding=padding)


def _grid(port: Port) -> list[int]:
    """The axes that can be the batch and the steps. A mask may have more, of size 1."""
    shape = port.shape or ()
    return [i for i, size in enumerate(shape) if size != 1 or i == 0 or len(shape) == 2]


def _batch_symbol(roles: Sequence[Role]) -> str | None:
    symbols = [d for role in roles for d in role.port.shape or () if isinstance(d, str)]
    candidates = [
        *(role.port.shape[0] for role in roles if role.kind == "lengths" and role.port.shape),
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
