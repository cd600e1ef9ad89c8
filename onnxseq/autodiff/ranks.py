"""Finds the ranks that onnx's inference loses where axes or a shape are computed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.cases import Cases
from onnxseq.autodiff.registry import is_float
from onnxseq.errors import Error
from onnxseq.graph.building import BOOL
from onnxseq.model.editor import exposing
from onnxseq.model.nodes import attribute, kind, subgraphs
from onnxseq.runtime.runner import Runner


def with_ranks(proto: onnx.ModelProto, defaults: Mapping[str, ir.TensorProtocol]) -> ir.Model:
    """Inputs get their `defaults` back once inference can no longer take those for constants."""
    model = ir.from_proto(proto)
    if _unknown(model):
        _infer(model)
    for x in model.graph.inputs:
        if x.name in defaults:
            x.const_value = defaults[str(x.name)]
            model.graph.register_initializer(x)
    if unknown := _unknown(model):
        for value, array in zip(unknown, _observe(model, unknown), strict=False):
            if isinstance(array, np.ndarray):
                value.dtype = value.dtype or ir.DataType.from_numpy(array.dtype)
                value.shape = ir.Shape([None] * array.ndim)
    goes_on = not defaults and any(kind(y.producer()) == "If" for y in _unknown(model))
    while goes_on:
        _take_certain_branches(model)
        _infer(model)
        goes_on = _presume_a_branch(model)
    return model


def _presume_a_branch(model: ir.Model) -> bool:
    """As if `squeeze` found a size of 1. The If's gradient refuses a run the other way."""
    for y in _unknown(model):
        if (node := y.producer()) and kind(node) == "If":
            shape = attribute(node, "then_branch").outputs[y.index()].shape
            if shape is not None:
                y.shape = ir.Shape([None] * len(shape))
                return True
    return False


def _unknown(model: ir.Model) -> list[ir.Value]:
    values = (y for node in model.graph for y in node.outputs if y.name and y.shape is None)
    return [y for y in values if not isinstance(y.type, ir.SequenceType)]


def _take_certain_branches(model: ir.Model) -> None:
    """TorchScript branches on ranks and fixed sizes. The branch not taken need make no sense."""
    from onnxscript.optimizer import fold_constants

    def is_about_sizes(node: ir.Node) -> bool | None:
        return False if any(x and is_float(x) for x in node.inputs) else None

    fold_constants(model, onnx_shape_inference=True, should_fold=is_about_sizes)
    NameFixPass()(model)


def _infer(model: ir.Model) -> None:
    from onnx_shape_inference import infer_symbolic_shapes  # Slow to import, and rarely needed.

    if not any(map(subgraphs, model.graph)):
        infer_symbolic_shapes(model, warn_on_missing=False)
        return
    # It takes a loop's first turn for all of them, and one branch for both. So from there on, only
    # its ranks hold.
    draft, doubted = ir.from_proto(ir.to_proto(model)), set[ir.Value]()
    for node in RecursiveGraphIterator(draft.graph):
        if kind(node) == "Loop" and node.inputs[1] is None:  # It insists on a condition.
            node.replace_input_with(1, ir.val("condition", BOOL, []))
    infer_symbolic_shapes(draft, warn_on_missing=False)
    for node, twin in zip(model.graph, draft.graph, strict=True):
        if subgraphs(node) or doubted.intersection(node.inputs):
            doubted.update(node.outputs)
        for y, found in zip(node.outputs, twin.outputs, strict=False):
            y.type = y.type or found.type
            if y not in doubted:
                y.shape = found.shape
            elif y.shape is None and found.shape is not None:
                y.shape = ir.Shape([None] * len(found.shape))


def _observe(model: ir.Model, values: list[ir.Value]) -> list[np.ndarray]:
    """A rank does not change with the input, so one run shows it. Gives [] if none succeeds."""
    proto, names = ir.to_proto(model), [str(value.name) for value in values]
    with suppress(Error):
        runner, cases = Runner(exposing(proto, names), "portable", threads=1), Cases(proto)
        # Sizes that the model needs alike are so in a square batch.
        for feeds in chain(cases.probes(), (cases.batch([n] * n) for n in (8, 64))):
            with suppress(Error):
                return runner.run(names, feeds)
    return []
