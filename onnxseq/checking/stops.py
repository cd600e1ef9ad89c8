"""For finite differences: a value that passes no gradient on must not move with the weights."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.checking.precise import Precise
from onnxseq.graph.building import rank
from onnxseq.model.editor import editing, hand_out
from onnxseq.model.for_training import DETACHED, PADDING_ROW, is_detach, padding_row
from onnxseq.model.nodes import operands
from onnxseq.model.protos import nodes_in_subgraphs
from onnxseq.runtime.feeds import Feeds

_HOLDS, _HELD, _SEEN = "stops/hold", "/held", "/seen"


def has_stops(model: onnx.ModelProto) -> bool:
    return any(map(_is_stop, model.graph.node))


def has_stops_in_subgraphs(model: onnx.ModelProto) -> bool:
    """Those have a value for each turn or branch, which no input can hold."""
    return any(map(_is_stop, nodes_in_subgraphs(model)))


def _is_stop(node: onnx.NodeProto) -> bool:
    return not {DETACHED, PADDING_ROW}.isdisjoint(entry.key for entry in node.metadata_props)


class Holding(Precise):
    """The model, with an input for what each `detach` gives, and each embedding of padding."""

    def __init__(self, source: onnx.ModelProto) -> None:
        model, self._names = ir.from_proto(source), list[str]()
        model.graph.inputs.append(holds := ir.val(_HOLDS, ir.DataType.BOOL, []))
        for node in [n for n in model.graph if is_detach(n) or padding_row(n) is not None]:
            self._names.append(name := f"stops/{len(self._names)}")
            _hold(model, node, holds, name)
        super().__init__(ir.to_proto(model))

    def held_at(self, point: Feeds) -> Feeds:
        unused = {name + _HELD: np.zeros(()) for name in self._names}
        results = self.results(point | unused | {_HOLDS: np.array(False)})
        held = {name + _HELD: results[name + _SEEN] for name in self._names}
        return held | {_HOLDS: np.array(True)}


def _hold(model: ir.Model, node: ir.Node, holds: ir.Value, name: str) -> None:
    (x, ids), y, graph = operands(node, 2), node.outputs[0], model.graph
    uses, held = list(y.uses()), ir.val(name + _HELD, y.dtype or ir.DataType.FLOAT)
    graph.inputs.append(held)
    with editing(model, "stops") as op:
        if (row := padding_row(node)) is not None:
            is_padding = op.Equal(op.Cast(ids, to=ir.DataType.INT64), row)
            holds = op.And(holds, op.Unsqueeze(is_padding, list(range(1 - rank(x), 0))))
        result, seen = op.Where(holds, held, y), op.Identity(y)
        if y.is_graph_output():
            hand_out(op, y, result)
    for user, position in uses:
        user.replace_input_with(position, result)
    seen.name = name + _SEEN
    graph.outputs.append(seen)
    graph.sort()
