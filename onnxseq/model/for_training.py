"""What a file says of how it trains. None of it changes what the file computes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.model.nodes import attribute, is_used, kind, operands

METADATA_KEY = "onnxseq.training"
#: In the metadata of a Dropout of ratio 0: no gradient passes. Unlike an Identity, that node
#: outlasts simplifiers, and onnxruntime still removes it on load.
DETACHED = "onnxseq.detached"
#: In the metadata of a Gather: the row that gets no gradient from it.
PADDING_ROW = "onnxseq.padding_row"


class Notes(NamedTuple):
    frozen: Sequence[str] = ()  # initializers that are no weights
    left_out: Sequence[str] = ()  # functions with which the source draws numbers in training

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Notes:
        try:
            stored = json.loads(metadata.get(METADATA_KEY, "{}"))
            return cls(*([str(name) for name in stored.get(key, ())] for key in cls._fields))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise Error(f"the model's {METADATA_KEY} metadata is damaged: {error}") from None

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(self._asdict())} if any(self) else {}


def is_detach(node: ir.Node | None) -> bool:
    return node is not None and kind(node) == "Dropout" and DETACHED in node.metadata_props


def is_idle(node: ir.Node) -> bool:
    """Whether it is a Dropout that only passes its input on, until a Trainer has it."""
    if kind(node) != "Dropout" or any(map(is_used, node.outputs[1:])):
        return False
    return (mode := operands(node, 3)[2]) is None or _number(mode) == 0


def idle_ratio(node: ir.Node) -> float | None:
    """Of an idle Dropout that a fused operator can stand for."""
    if not is_idle(node) or is_detach(node):
        return None
    ratio = 0.5 if (given := operands(node, 2)[1]) is None else _number(given)
    return ratio if ratio is not None and 0 <= ratio <= 1 else None


def padding_row(node: ir.Node) -> int | None:
    text = node.metadata_props.get(PADDING_ROW) if kind(node) == "Gather" else None
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19) or attribute(node, "axis", 0):
        raise Error(f"the {PADDING_ROW} metadata of the node {node.name!r} is damaged")
    return int(text)


def _number(value: ir.Value) -> float | None:
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
