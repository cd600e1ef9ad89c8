"""What each input of a model is for, as far as the graph and its names tell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from onnxseq.runtime.files import walk
from onnxseq.runtime.signature import Port, Signature, leaves

_RECURRENT = ("LSTM", "GRU", "RNN")
# Operators whose first output holds values of their data input, so that ids stay ids.
_CARRIERS = {
    *("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten", "Expand"),
    *("Slice", "Gather", "GatherND", "Concat", "Where", "TopK", "Pad", "Add", "Sub"),
    *("Narrow", "NarrowTable", "Replicate", "PaddingReshape", "Pool", "FromSamples", "FromPadded"),
    "ToPadded",
}
_BATCH_NAME = re.compile(r"batch|^(n|b|bs|rows)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|len|step|frame|token|sample|^[tls]$", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    port: Port
    batch_axis: int | None
    kind: str = "data"  # or "lengths", or "mask"
    id_limit: int | None = None  # the rows of the smallest table that it indexes

    def time_axes(self) -> list[int]:
        """The dynamic axes other than the batch."""
        shape = self.port.shape or ()
        return [i for i, d in enumerate(shape) if not isinstance(d, int) and i != self.batch_axis]


def roles_of(model: onnx.ModelProto, signature: Signature) -> list[Role]:
    flow = _Flow(model)
    ports = list(leaves(signature.inputs))
    if signature.built_here or any(port.ragged for port in ports):
        batches = {signature.tensors[p.lengths].shape for p in ports if p.ragged}
        return [
            Role(
                p,
                0 if p.ragged or (p.shape or ())[:1] in batches else None,
                "data",
                flow.id_limit(p),
            )
            for p in ports
        ]
    kinds = {port.name: flow.kind(port) for port in ports}
    batch = _batch_symbol(ports, kinds)
    return [Role(p, _batch_axis(p, batch, flow), kinds[p.name], flow.id_limit(p)) for p in ports]


def _batch_symbol(ports: list[Port], kinds: dict[str, str]) -> str | None:
    symbols = [d for port in ports for d in port.shape or () if isinstance(d, str)]
    candidates = [
        *(port.shape[0] for port in ports if kinds[port.name] == "lengths" and port.shape),
        *(symbol for symbol in symbols if _BATCH_NAME.search(symbol)),
    ]
    return next((symbol for symbol in candidates if isinstance(symbol, str)), None)


def _batch_axis(port: Port, batch: str | None, flow: _Flow) -> int | None:
    shape = port.shape or ()
    if batch is not None and batch in shape:
        return shape.index(batch)
    axis = 1 if flow.is_time_major(port) else 0
    if axis >= len(shape) or isinstance(size := shape[axis], int):
        return None
    return None if size is not None and _TIME_NAME.search(size) else axis


class _Flow:
    """Follows an input's values through the operators that only move them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._uses = defaultdict(list)
        self._tables = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
        for node in walk(model.graph.node):
            for position, name in enumerate(node.input):
                self._uses[name].append((node, position))
            if node.op_type == "Constant" and node.attribute and node.output:
                self._tables[node.output[0]] = list(node.attribute[0].t.dims)

    def _reached(
        self, port: Port, skip: tuple[str, ...] = ()
    ) -> Iterator[tuple[onnx.NodeProto, int]]:
        pending, seen = [port.name], {port.name}
        while pending:
            for node, position in self._uses[pending.pop()]:
                yield node, position
                carries = position == 0 or node.op_type in ("Concat", "Where", "Add")
                if carries and node.op_type in _CARRIERS and node.op_type not in skip:
                    fresh = set(node.output[:1]) - seen
                    seen |= fresh
                    pending += fresh

    def id_limit(self, port: Port) -> int | None:
        sizes = [
            table[0]
            for node, position in self._reached(port)
            if node.op_type == "Gather" and position == 1 and _attribute(node, "axis") == 0
            if len(table := self._tables.get(node.input[0], [])) > 1
        ]
        return min(sizes, default=None)

    def kind(self, port: Port) -> str:
        if port.dtype is None or port.shape is None:
            return "data"
        if port.dtype.kind in "iu" and len(port.shape) == 1:
            counts_steps = any(
                n.op_type in _RECURRENT and i == (1 if n.domain == "onnxseq.rnn" else 4)
                for n, i in self._reached(port)
            )
            if counts_steps or re.search(r"len(gth)?s?($|_)", port.name, re.IGNORECASE):
                return "lengths"
        return "mask" if "mask" in port.name.lower() and len(port.shape) == 2 else "data"

    def is_time_major(self, port: Port) -> bool:
        """Whether the input reaches a recurrence, perhaps embedded, with its axes as they came."""
        moving = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
        for node, position in self._reached(port, skip=moving):
            if node.op_type in _RECURRENT and not node.domain and position in (0, 5, 6):
                return _attribute(node, "layout") == 0
            embeds = node.op_type == "Gather" and position == 1 and node.input[0] in self._tables
            if embeds and self.is_time_major(Port(node.output[0], None, None)):
                return True
        return False


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
