"""Carries what only training needs from the exporter's graph into the file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.convert.torch import internals
from onnxseq.model.for_training import DETACHED, PADDING_ROW, idle_ratio
from onnxseq.model.nodes import attribute, kind

#: In the `meta` of an initializer that PyTorch does not train.
FROZEN = "frozen"


@contextmanager
def keeping_dropouts(model: ir.Model) -> Iterator[None]:
    """A simplifier removes a Dropout that is off or has the ratio 0, and merges two alike."""
    ratios = []
    for number, node in enumerate(_dropouts(model)):
        node.resize_inputs(2)
        ratios.append(ratio := idle_ratio(node))
        assert ratio is not None
        node.attributes["seed"] = ir.AttrInt64("seed", number)
        _set_constants(node, np.float32(0.5), np.True_)
    yield
    for node in _dropouts(model):
        _set_constants(node, np.float32(ratio := ratios[attribute(node, "seed")]))
        if not ratio:
            node.metadata_props[DETACHED] = "1"


def _set_constants(node: ir.Node, *numbers: np.generic) -> None:
    node.resize_inputs(1 + len(numbers))
    for position, number in enumerate(numbers, 1):
        tensor = ir.tensor(np.asarray(number))
        value = ir.val(f"{node.outputs[0].name}/{number}", tensor.dtype, [])
        node.prepend(ir.node("Constant", [], {"value": tensor}, outputs=[value]))
        node.replace_input_with(position, value)


def note_padding_rows(model: ir.Model) -> None:
    for node in RecursiveGraphIterator(model.graph):
        if kind(node) == "Gather" and (row := internals.padding_idx_of(node)) is not None:
            node.metadata_props[PADDING_ROW] = str(row)


def _dropouts(model: ir.Model) -> list[ir.Node]:
    return [node for node in RecursiveGraphIterator(model.graph) if kind(node) == "Dropout"]
