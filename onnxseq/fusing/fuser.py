"""The passes of fusing, in their order."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.errors import Error
from onnxseq.fusing.contrib import take_apart
from onnxseq.fusing.match import Matcher
from onnxseq.fusing.picks import Pick
from onnxseq.fusing.rewrite import emit_found, join_projections
from onnxseq.fusing.rotations import emit_rotations, rotations
from onnxseq.fusing.rows import Rows
from onnxseq.model.editor import drop_unused, editing
from onnxseq.model.finishing import finished, output_ranks
from onnxseq.model.normalise import normalised
from onnxseq.model.protos import foreign_scopes, is_emitted
from onnxseq.ops.dense import Dense
from onnxseq.runtime.feeds import Feeds

_SEEDS = ("MatMul", "Gemm", "LayerNormalization", "RMSNormalization", "ReduceMean")


@dataclass
class Fused:
    model: onnx.ModelProto  # the source itself, if there was nothing to do
    counts: Counter[str] = field(default_factory=Counter)  # of the new nodes, by operator
    pruned: int = 0  # how many of them run only on the rows that an output needs
    obstacle: str = ""


def fuse_model(source: onnx.ModelProto, cases: Cases, sample: Feeds | None = None) -> Fused:
    nodes = (node for scope in foreign_scopes(source) for node in scope.node)
    if not any(seed in node.op_type for node in nodes for seed in _SEEDS):
        return Fused(source)
    try:
        model = normalised(source, keeps=is_emitted)
        take_apart(model)
        drop_unused(model)
        facts = Facts(model, cases.probes(sample), strict=True)
    except Error as error:  # The model is right as it is.
        return Fused(source, obstacle=str(error))
    rows, ranks, before = (
        Rows(model.graph, facts),
        output_ranks(model, facts.shape),
        set(model.graph),
    )
    blocks, turns = list(Matcher(rows).blocks()), list(rotations(rows))
    if not blocks:
        return Fused(source)
    with editing(model, "fuse") as op:
        for found in blocks:
            emit_found(op, found, rows)
        emit_rotations(op, turns, rows)
    drop_unused(model)
    pruned = _prune(model, rows)
    with editing(model, "fuse") as op:
        join_projections(op, rows)
    drop_unused(model)
    added = (node for node in model.graph if node not in before)
    new = Counter(n.op_type for n in added if n.domain == Dense.domain or n.op_type == "Rotary")
    return Fused(finished(model, source, ranks), new, pruned)


def _prune(model: ir.Model, rows: Rows) -> int:
    count = 0
    for node in reversed([n for n in model.graph if n.op_type in ("Gather", "Slice", "Pool")]):
        if node.graph is not None and (pick := Pick(node, rows)).saves_work:
            with editing(model, "pick", before=node) as op:
                pick.rewrite(op)
            drop_unused(model)
            count += sum(member.domain == Dense.domain for member in pick.members)
    return count
