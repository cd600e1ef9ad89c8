"""Has a model that computes in float16 do so in float32, behind the same inputs and outputs."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.graph.building import FLOAT
from onnxseq.model.editor import editing, hand_out
from onnxseq.model.nodes import RESHAPES, attribute, kind
from onnxseq.model.protos import all_graphs, is_emitted, nodes_outside_bodies
from onnxseq.model.weight_store import array_of

HALF = ir.DataType.FLOAT16
_MOVES = {*RESHAPES, "Concat", "Expand", "Gather", "Pad", "Slice", "Transpose"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision", "stash_type")
# GELU is known by its constants, which float16 has rounded.
_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_UNROUNDED = {np.float16(x): x for x in (2**0.5, 0.5**0.5, _ROOT, _CUBIC, _ROOT * _CUBIC)}


def computes_in_half(model: onnx.ModelProto) -> bool:
    """Not if it only stores, moves and casts float16, which is exact."""
    halves = {t.name for g in all_graphs(model) for t in g.initializer if t.data_type == HALF}
    halves |= {x.name for x in model.graph.input if x.type.tensor_type.elem_type == HALF}
    for node in nodes_outside_bodies(model):
        if any(a.t.data_type == HALF or (a.name == "to" and a.i == HALF) for a in node.attribute):
            halves.update(node.output)
        elif node.op_type not in ("Cast", "Shape", "Size") and halves.intersection(node.input):
            if node.op_type not in _MOVES and not is_emitted(node):
                return True
            halves.update(node.output[:1])
    return False


def can_widen(model: ir.Model) -> bool:
    """A body is made for its types, and some operators and ports depend on the very bits."""
    ports = (*model.graph.inputs, *model.graph.outputs)
    if any(x.dtype == HALF and not isinstance(x.type, ir.TensorType) for x in ports):
        return False
    nodes = RecursiveGraphIterator(model.graph)
    return not model.functions and all(kind(node) != "BitCast" for node in nodes)


def widen(model: ir.Model) -> None:
    """Matrices stay as they are stored, behind a Cast that onnxruntime works out when it loads."""
    graph = model.graph
    matrices = [x for x in graph.initializers.values() if len(x.shape or ()) > 1 and not _is_one(x)]
    stored = [x for x in dict.fromkeys((*graph.inputs, *matrices)) if x.dtype == HALF]
    results = [y for y in dict.fromkeys(graph.outputs) if y.dtype == HALF and y not in stored]
    narrow = {y.name for y in results}
    for node in RecursiveGraphIterator(graph):
        _widen_attributes(node)
    for scope in model.graphs():
        computed = [y for node in scope for y in node.outputs]
        for value in {*scope.inputs, *scope.initializers.values(), *computed}.difference(stored):
            _widen_value(value)
    with editing(model, "float32") as op:
        for x in stored:
            uses, wide = list(x.uses()), op.Cast(x, to=FLOAT)
            for node, index in uses:
                node.replace_input_with(index, wide)
        for y in results:
            hand_out(op, y, op.Cast(y, to=HALF))
    for y in graph.outputs:
        if y.name in narrow:
            y.type = ir.TensorType(HALF)
    _drop_idle_casts(graph)


def _is_one(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size == 1


def _widen_attributes(node: ir.Node) -> None:
    for name, entry in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and entry.value == HALF:
            node.attributes[name] = ir.AttrInt64(name, FLOAT)
        elif entry.type == ir.AttributeType.TENSOR and entry.value.dtype == HALF:
            node.attributes[name] = ir.AttrTensor(name, _wide(entry.value))


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == HALF:
        value.const_value = _wide(value.const_value)
    if value.dtype == HALF:
        value.type = ir.TensorType(FLOAT) if isinstance(value.type, ir.TensorType) else None


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    array = array_of(tensor).astype(np.float32)
    if array.size == 1:
        array[...] = _UNROUNDED.get(np.float16(array.item()), array)
    return ir.Tensor(array, name=tensor.name, metadata_props=dict(tensor.metadata_props))


def _drop_idle_casts(graph: ir.Graph) -> None:
    for node in [node for node in graph if kind(node) == "Cast"]:
        (x,), (y,) = node.inputs, node.outputs
        if x and x.dtype == attribute(node, "to") == FLOAT and not y.is_graph_output():
            y.replace_all_uses_with(x)
            graph.remove(node, safe=True)
