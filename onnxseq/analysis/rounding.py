"""Where a model rounds more coarsely than float32 does."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from onnxseq.model.half import computes_in_half
from onnxseq.model.protos import all_nodes, walk

_BY_BATCH = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# onnxruntime may also round the activations that meet a dequantised weight.
_OTHERWISE = ("QuantizeLinear", "DequantizeLinear", "MatMulNBits", "QLinear", "QGemm")
_KEEP_WHOLE = ("Add", "Cast", "Gather", "Reshape")


def quantises_by_batch(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _BY_BATCH for node in all_nodes(model))


def rounds_otherwise(model: onnx.ModelProto) -> bool:
    """By fixed scales, or to float16."""
    if computes_in_half(model):
        return True
    is_static = any(node.op_type.startswith(_OTHERWISE) for node in all_nodes(model))
    return is_static and not quantises_by_batch(model)


def step_roundings(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The Round nodes that feed an integer product, as in our int8 bodies, inlined or not."""
    for scope in (model.graph, *model.functions):
        nodes = list(walk(scope.node))
        producers = {name: node for node in nodes for name in node.output}
        for node in (node for node in nodes if node.op_type == "MatMulInteger"):
            source = producers.get(node.input[0]) if node.input else None
            while source is not None and source.op_type in _KEEP_WHOLE and source.input:
                source = producers.pop(source.input[0], None)
            if source is not None and source.op_type == "Round":
                yield source
