"""Spells out the nodes of onnxruntime's that hide a lookup, a product or a part of an attention."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.model.contrib import can_spell, spelled
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import kind, microsoft, operands

_NEED_RANKS = microsoft("FusedMatMul", "TransposeMatMul", "QLinearSoftmax")
_KINDS = (
    *_NEED_RANKS,
    *microsoft("FusedGemm", "EmbedLayerNormalization", "QEmbedLayerNormalization"),
    *microsoft("QLinearAdd", "QLinearMul", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearWhere"),
)


def has_contrib(model: onnx.ModelProto) -> bool:
    return any(kind(node) in _KINDS for node in model.graph.node)


def spell_out(model: ir.Model, learn: Callable[[], Facts]) -> None:
    """`learn` runs the model, for the few spellings that need a rank or a type."""
    nodes = [node for node in model.graph if kind(node) in _KINDS]
    if ranked := [node for node in nodes if kind(node) in _NEED_RANKS]:
        facts = learn()
        for x in (x for node in ranked for x in operands(node, 2)):
            x.dtype, x.shape = facts.dtype(x), ir.Shape(map(fixed, facts.dims(x)))
    with editing(model, "spelled") as op:
        for node in filter(can_spell, nodes):
            replace(op, node, spelled(op, node))
