"""A model on the reference, in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.checking.compare import Results, compare
from onnxseq.errors import Error
from onnxseq.model.operators import without_functions
from onnxseq.model.weight_store import array_of, stored
from onnxseq.runtime.feeds import Feeds

_SINGLE = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Precise:
    def __init__(self, model: onnx.ModelProto) -> None:
        from onnxseq.runtime.backends.reference import ReferenceBackend  # Slow to import.

        wide = _in_float64(model)
        self.weights = {
            name: value.const_value
            for name, value in wide.graph.initializers.items()
            if value.const_value is not None
        }
        self._outputs = [output.name for output in model.graph.output]
        self._backend = ReferenceBackend(ir.to_proto(wide), any_precision=True)

    def results(self, feeds: Feeds) -> Results:
        arrays = self._backend.run(self._outputs, {name: widened(x) for name, x in feeds.items()})
        return dict(zip(self._outputs, arrays, strict=True))

    def disowns(self, feeds: Feeds, single: Results, tolerance: float) -> bool:
        """Whether its results are NaN, or further than `tolerance` from those in float32."""
        try:
            results = self.results(feeds)
        except Error:
            return False
        return any(
            np.isnan(y).any() or compare(name, widened(single[name]), y, tolerance).problem
            for name, y in results.items()
            if isinstance(y, np.ndarray) and y.dtype == np.float64
        )


def widened(array: Any) -> Any:
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return array.astype(np.float64) if is_float else array


def _widened_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return stored(ir.tensor(widened(array_of(tensor)), name=tensor.name))


def _in_float64(proto: onnx.ModelProto) -> ir.Model:
    model = without_functions(proto)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _SINGLE:
                value.const_value = _widened_tensor(value.const_value)
                value.dtype = ir.DataType.DOUBLE
    for value in (
        *model.graph.inputs,
        *model.graph.outputs,
        *(y for n in model.graph for y in n.outputs),
    ):
        if isinstance(value.type, ir.TensorType) and value.dtype in _SINGLE:
            value.type = ir.TensorType(ir.DataType.DOUBLE)
    for node in RecursiveGraphIterator(model.graph):
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value in _SINGLE:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.DOUBLE)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _SINGLE:
                node.attributes[name] = ir.AttrTensor(name, _widened_tensor(attribute.value))
            elif node.op_type == "Constant" and name in ("value_float", "value_floats"):
                del node.attributes[name]
                node.attributes["value"] = ir.AttrTensor(
                    "value", ir.tensor(np.array(attribute.value, np.float64))
                )
        if node.op_type == "GroupNormalization":
            node.attributes["stash_type"] = ir.AttrInt64("stash_type", ir.DataType.DOUBLE)
        if node.op_type == "ConstantOfShape" and not node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.zeros(1)))
    return model
