"""A model whose large weights are still plain arrays, so that neither checking nor writing it
copies them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from onnxseq.model.protos import check_size, copied

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # The numbers of those fields in onnx.proto.


def with_weights_as_inputs(
    model: onnx.ModelProto, held: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """An input with an initializer is optional, so an empty one leaves the signature as it is."""
    fed = _without(model, held)
    for name, array in held.items():
        empty = np.empty([0] * array.ndim, array.dtype)
        fed.graph.initializer.append(onnx.numpy_helper.from_array(empty, name))
        fed.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * array.ndim)
        )
    return fed


def pieces(model: onnx.ModelProto, held: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """The whole model's file, in pieces."""
    rest = _without(model, held)
    graph: list[bytes | memoryview] = [rest.graph.SerializeToString()]
    for name, array in held.items():
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        data = array.astype("<f4", copy=False).data.cast("B")
        graph += _field(_INITIALIZER, [tensor.SerializeToString(), *_field(_RAW_DATA, [data])])
    rest.ClearField("graph")
    whole = [rest.SerializeToString(), *_field(_GRAPH, graph)]
    check_size(sum(map(len, whole)))
    return whole


def _without(model: onnx.ModelProto, held: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    rest = copied(model)
    for entries in (rest.graph.initializer, rest.graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in held:
                del entries[index]
    return rest


def _field(number: int, content: list[bytes | memoryview]) -> list[bytes | memoryview]:
    header, size = [number << 3 | 2], sum(map(len, content))
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*header, size]), *content]
