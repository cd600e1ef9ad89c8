"""Brings someone else's model to the opset of our bodies."""

from __future__ import annotations

import math

import onnx
from onnx import version_converter

from onnxseq.errors import Error
from onnxseq.graph.building import OPSET
from onnxseq.model.protos import copied, opsets_of, walk

_LARGEST_READ = 1024
# onnxruntime has these in the standard domain at every opset, and its optimiser writes them there.
_UNOFFICIAL = ("LayerNormalization", "SimplifiedLayerNormalization")
_ASIDE = "onnxseq.aside"


def at_our_opset(source: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's converter drops metadata and functions, so only its nodes and constants are taken."""
    model = copied(source)
    # Declared shapes are often wrong. onnxruntime forgives that, and the converter does not.
    del model.graph.value_info[:]
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    _weights_as_inputs(model.graph)
    _set_unofficial_aside(model)
    try:
        if (version := opsets_of(model)[""]) > OPSET:
            for node in walk(model.graph.node):
                _drop_later_attributes(node, version)
        converted = version_converter.convert_version(model, OPSET)
    except Exception as error:
        raise Error(f"the model cannot be brought to opset {OPSET}: {error}") from None
    model.CopyFrom(source)
    notes = {tuple(node.output): node.metadata_props for node in source.graph.node}
    weights = {tensor.name for tensor in source.graph.initializer}
    del model.graph.node[:]
    model.graph.node.extend(converted.graph.node)
    model.graph.initializer.extend(t for t in converted.graph.initializer if t.name not in weights)
    for node in (node for node in walk(model.graph.node) if node.domain == _ASIDE):
        node.domain = ""
    for node in model.graph.node:
        if not node.metadata_props:
            node.metadata_props.extend(notes.get(tuple(node.output), ()))
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = OPSET
    return model


def _set_unofficial_aside(model: onnx.ModelProto) -> None:
    """The converter refuses them, but passes over the nodes of other domains."""
    version = opsets_of(model)[""]
    model.opset_import.append(onnx.helper.make_opsetid(_ASIDE, 1))
    for node in walk(model.graph.node):
        if node.op_type in _UNOFFICIAL and not (
            node.domain or onnx.defs.has(node.op_type, version)
        ):
            node.domain = _ASIDE


def _weights_as_inputs(graph: onnx.GraphProto) -> None:
    """The converter reads only small constants, and would copy the rest several times."""
    inputs = {x.name for x in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > _LARGEST_READ:
            if tensor.name not in inputs:
                port = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(port)
            del graph.initializer[index]


def _drop_later_attributes(node: onnx.NodeProto, version: int) -> None:
    """Only those at their defaults may go. The converter would pass over some others."""
    if node.domain or not onnx.defs.has(node.op_type, OPSET):
        return
    ours, theirs = (onnx.defs.get_schema(node.op_type, v).attributes for v in (OPSET, version))
    value_of = onnx.helper.get_attribute_value
    for entry in [entry for entry in node.attribute if entry.name not in ours]:
        later = theirs.get(entry.name)
        if later is None or value_of(entry) != value_of(later.default_value):
            name = node.name or node.output[0]
            raise Error(f"it has no attribute {entry.name}, which {node.op_type} {name!r} sets")
        node.attribute.remove(entry)
