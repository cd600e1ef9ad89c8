"""Looking through a model in its stored form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import EncodeError

from onnxseq.errors import Error

MOST_BYTES = 2**31 - 1  # of one protobuf message
_TOO_LARGE = "exceeds the 2 GiB that fit in one ONNX file"


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from walk(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from _subgraphs(node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
        for graph in _subgraphs(node):
            yield from graph.initializer
    for function in model.functions:
        for default in function.attribute_proto:
            yield from (default.t, *default.tensors)


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {opset.domain: opset.version for opset in model.opset_import}


def metadata_of(model: onnx.ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def copied(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def serialize(model: onnx.ModelProto) -> bytes:
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise Error(f"the model {_TOO_LARGE}: {error}") from None
    check_size(len(content))  # Some builds of protobuf write what none can read.
    return content


def check_size(size: int, name: object = "the model") -> None:
    """For before the bytes are read or made, which could take minutes and all memory."""
    if size > MOST_BYTES:
        raise Error(f"{name} {_TOO_LARGE}: it has {size:,} bytes")


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs
