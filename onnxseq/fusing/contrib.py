"""Takes apart the nodes into which onnxruntime's optimiser moves a product's bias."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import FLOAT
from onnxseq.model.constants import stored_tensor
from onnxseq.model.contrib import can_spell, spelled
from onnxseq.model.contrib.layers import GELUS, SKIP_NORMS
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import kind


def take_apart(model: ir.Model) -> None:
    for node in [node for node in model.graph if kind(node) in (*GELUS, *SKIP_NORMS)]:
        sources = (x.producer() for x in node.inputs[:2] if x is not None)
        weights = (stored_tensor(x) for x in node.inputs if x is not None)
        is_float32 = any(tensor is not None and tensor.dtype == FLOAT for tensor in weights)
        is_after_product = any(kind(source) in ("MatMul", "Gemm", "Add") for source in sources)
        if is_float32 and is_after_product and can_spell(node):
            with editing(model, "apart", before=node) as op:
                replace(op, node, spelled(op, node))
