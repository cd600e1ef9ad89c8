"""Brings someone else's model to the opset of our bodies."""

from __future__ import annotations

import onnx
from onnx import version_converter

from onnxseq.errors import Error
from onnxseq.graph.building import OPSET


def at_our_opset(source: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's converter drops metadata and functions, so only its nodes and constants are taken."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    # Declared shapes are often wrong. onnxruntime forgives that, and the converter does not.
    del model.graph.value_info[:]
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    try:
        converted = version_converter.convert_version(model, OPSET)
    except Exception as error:
        raise Error(f"the model cannot be brought to opset {OPSET}: {error}") from None
    model.CopyFrom(source)
    notes = {tuple(node.output): node.metadata_props for node in source.graph.node}
    weights = {tensor.name for tensor in source.graph.initializer}
    del model.graph.node[:]
    model.graph.node.extend(converted.graph.node)
    model.graph.initializer.extend(t for t in converted.graph.initializer if t.name not in weights)
    for node in model.graph.node:
        if not node.metadata_props:
            node.metadata_props.extend(notes.get(tuple(node.output), ()))
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.domain, opset.version = "", OPSET
    return model
