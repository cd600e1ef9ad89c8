"""onnxruntime's fused nodes are differentiated as the standard ones that they stand for."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxseq.model.contrib import SPELLINGS, can_spell, spelled
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import kind

FUSED = [name for name in SPELLINGS if "QLinear" not in name and "QEmbed" not in name]


def spell_out_fused(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    for node in [node for node in nodes if kind(node) in FUSED]:
        is_typed = all(x is None or (x.type and x.shape is not None) for x in node.inputs)
        if is_typed and can_spell(node):
            with editing(model, "spelled", before=node) as op:
                replace(op, node, spelled(op, node))
