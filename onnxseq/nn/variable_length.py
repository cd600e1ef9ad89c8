"""The layer that runs a network on each sequence of a ragged batch."""

from __future__ import annotations

import os
from typing import Any

import onnx

from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import dims, size
from onnxseq.nn.custom import as_layer
from onnxseq.nn.flow import Flow, Flows, Refusal, flows, map_flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.nn.wrapped_graph import WrappedGraph
from onnxseq.ops.variable_length import Pool


class VariableLength(Layer):
    """Applies `module` to each sequence of a ragged batch, as if it were alone.

    `module` sees `[steps, ...]`. In a table, other tensors have one row per sequence, and it sees
    that row. `last_only` keeps each result's last step. `module` may also be an ONNX model, or its
    path, that maps packed rows and their mask to packed rows, and `gap` is then the number of
    masked steps between two sequences.
    """

    def __init__(self, module: Any, last_only: bool = False, *, gap: int = 1) -> None:
        super().__init__(last_only=(last_only, False), gap=(gap, 1))
        is_graph = isinstance(module, onnx.ModelProto | str | os.PathLike)
        if gap != 1 and not is_graph:
            raise Error("VariableLength: gap is for an ONNX graph, since layers need none")
        self._adopt({"": WrappedGraph(module, gap) if is_graph else as_layer(module)})
        self._last_only = last_only

    def _build(self, scope: Scope, x: Flows) -> Flows:
        if scope.inside:
            raise Refusal("cannot be nested in another VariableLength")
        lengths = next((flow.lengths for flow in flows(x) if flow.lengths is not None), None)
        if lengths is None:
            raise Refusal(
                "expected a ragged batch: a list of arrays, each [steps, ...], or a Ragged"
            )
        op, first_lengths = scope.op, lengths

        def enter(flow: Flow) -> Flow:
            if flow.lengths is first_lengths:
                return flow
            rows = flow.value if flow.lengths is None else flow.lengths
            if not dims(rows):
                raise Refusal("expected one row per sequence, got a single number")
            scope.link_sizes(dims(rows)[0], dims(first_lengths)[0])
            wrong = op.Not(op.Equal(size(op, rows), size(op, first_lengths)))
            checked = checks.guard_tensor(
                op, rows, wrong, scope.label, "one row per sequence in each entry"
            )
            scope.unchecked[checked] = rows
            return (
                Flow(checked, stacked=True) if flow.lengths is None else Flow(flow.value, checked)
            )

        def leave(flow: Flow) -> Flow:
            if self._last_only and flow.lengths is not None:
                return Flow(scope.emit(Pool("last"), flow.value, flow.lengths))
            return Flow(flow.value, flow.lengths, compact=flow.compact)

        x = map_flows(enter, x)
        scope.inside = True
        y = scope.apply(self._children[""], x)
        scope.inside = False
        if self._last_only and all(flow.lengths is None for flow in flows(y)):
            raise Refusal("expected a module that returns steps, but it has pooled them already")
        return map_flows(leave, y)
