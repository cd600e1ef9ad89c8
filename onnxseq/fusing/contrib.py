"""Takes apart the nodes into which onnxruntime's optimiser moves a product's bias."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, constant
from onnxseq.model.constants import stored_tensor
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import attribute, is_used, kind, microsoft, operands

_GELUS = dict(zip(microsoft("BiasGelu", "FastGelu"), ("none", "tanh"), strict=True))
_NORMS = microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def take_apart(model: ir.Model) -> None:
    for node in [node for node in model.graph if kind(node) in (*_GELUS, *_NORMS)]:
        sources = (x.producer() for x in node.inputs[:2] if x is not None)
        weights = (stored_tensor(x) for x in node.inputs if x is not None)
        is_float32 = any(tensor is not None and tensor.dtype == FLOAT for tensor in weights)
        is_after_product = any(kind(source) in ("MatMul", "Gemm", "Add") for source in sources)
        if is_float32 and is_after_product and not any(map(is_used, node.outputs[1:3])):
            with editing(model, "apart", before=node) as op:
                replace(op, node, _gelu(op, node) if kind(node) in _GELUS else _norm(op, node))


def _gelu(op: Op, node: ir.Node) -> list[ir.Value]:
    return [op.Gelu(op.Add(*node.inputs), approximate=_GELUS[kind(node)])]


def _norm(op: Op, node: ir.Node) -> list[ir.Value]:
    x, skip, scale, *rest = operands(node, 5)
    is_rms, epsilon = "Simplified" in node.op_type, attribute(node, "epsilon", 1e-12)
    if bias := rest[0 if is_rms else 1]:
        # The bias goes with whichever of the two is the product.
        x, skip = (x, skip) if kind(x.producer()) == "MatMul" else (skip, x)
        x = op.Add(x, bias)
    total = op.Add(x, skip)
    if is_rms:
        square = op.ReduceMean(op.Mul(total, total), [-1], keepdims=1)
        y = op.Mul(op.Div(total, op.Sqrt(op.Add(square, constant(op, epsilon, FLOAT)))), scale)
    else:
        y = op.LayerNormalization(total, scale, rest[0], epsilon=epsilon)
    return [y, y, y, total]  # Nothing reads the two between.
