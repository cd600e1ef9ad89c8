"""A user's own ONNX graph over packed rows, as a layer inside VariableLength."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import (
    BOOL,
    FLOAT,
    OPSET,
    Op,
    cast,
    constant,
    dims,
    dtype_of,
    rank,
    shaped,
    vector,
)
from onnxseq.graph.quarantine import finite_steps, poison
from onnxseq.model.normalise import normalised
from onnxseq.model.opset import at_our_opset
from onnxseq.model.reading import ModelSource, external_data_of, read_model
from onnxseq.nn.flow import Flow, Flows, Refusal, one_tensor
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.ops.variable_length import FromSamples, Plan, ToSamples, ZeroMask

_FLOATS = (FLOAT, ir.DataType.DOUBLE)


class WrappedGraph(Layer):
    def __init__(self, source: ModelSource, gap: int) -> None:
        model = _prepared(read_model(source))
        super().__init__(model.graph.name)
        self._weight_files = external_data_of(source).files
        self._plan, self._opsets, self._graph = Plan(gap), model.opset_imports, model.graph
        ports = (*self._graph.inputs, *self._graph.outputs)
        if len(self._graph.inputs) not in (1, 2) or any(
            port.dtype is None or port.shape is None or rank(port) < 2 for port in ports
        ):
            raise Error(
                "VariableLength: expected a graph from packed rows, [longest, rows, ...], and "
                "their mask, [longest, rows], to packed rows, with declared types and ranks"
            )
        for name, value in self._graph.initializers.items():
            if value.dtype == FLOAT and value.const_value is not None:
                self._weights[name] = np.array(value.const_value.numpy())
        # The sizes that the graph was written for say nothing about those that it will get.
        for node in RecursiveGraphIterator(self._graph):
            for value in node.outputs:
                value.shape = value.shape if value.is_graph_output() else None

    def _label(self) -> str:
        return f"ONNX graph {self._arguments}"

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x, op = self._as_declared(scope, one_tensor(x)), scope.op
        if x.lengths is None:
            raise Refusal("expected a ragged batch")
        scope.runs_user_code = True
        scope.weight_files += self._weight_files
        finite = finite_steps(op, x.value, x.lengths) if x.dtype in _FLOATS else None
        steps = x.value if finite is None else scope.emit(ZeroMask(), x.value, op.Not(finite))
        plan = (x.lengths, *scope.emit(self._plan, x.lengths))
        packed, mask = scope.emit(FromSamples(), steps, *plan)

        # An empty batch gets one masked slot: onnxruntime's LSTM and GRU abort on less.
        grid = op.Shape(mask)
        pads = vector(op, 0, 0, op.Sub(op.Max(grid, 1), grid))
        mask = shaped(op.Pad(mask, pads, constant(op, True, BOOL)), [None, None])
        packed = shaped(op.Pad(packed, pads, None, [0, 1]), [None, None, *x.shape[1:]])

        results = []
        for formal, y in zip(self._graph.outputs, self._inline(scope, packed, mask), strict=True):
            wrong = checks.differs(op, op.Shape(y, end=2), op.Shape(mask))
            y.dtype = dtype_of(formal)
            y = shaped(
                y, [None, None, *(d if isinstance(d, int) else None for d in dims(formal)[2:])]
            )
            y = checks.guard_tensor(
                op, y, wrong, scope.label, "a result of shape [longest, rows, ...]"
            )
            y = scope.emit(ToSamples(), shaped(op.Slice(y, [0, 0], grid, [0, 1]), dims(y)), *plan)
            y = shaped(y, [x.shape[0], *dims(y)[1:]])
            results.append(
                x.holding(y if finite is None or y.dtype not in _FLOATS else poison(op, y, finite))
            )
        return results[0] if len(results) == 1 else tuple(results)

    def _as_declared(self, scope: Scope, x: Flow) -> Flow:
        formal = self._graph.inputs[0]
        if x.rank != rank(formal) - 1:
            raise Refusal(f"expected steps of rank {rank(formal) - 2}, got rank {x.rank - 1}")
        for mine, wanted in zip(x.shape[1:], dims(formal)[2:], strict=True):
            if isinstance(wanted, int):
                scope.expect_size(mine, wanted, f"steps of shape {dims(formal)[2:]}")
        if x.dtype.is_floating_point() != dtype_of(formal).is_floating_point():
            raise Refusal(f"expected {dtype_of(formal).numpy()}, got {x.dtype.numpy()}")
        return x.holding(cast(scope.op, x.value, dtype_of(formal)))

    def _inline(self, scope: Scope, packed: ir.Value, mask: ir.Value) -> list[ir.Value]:
        op, graph = scope.op, self._graph.clone()
        arguments = [packed, *(_mask_like(op, mask, formal) for formal in graph.inputs[1:])]
        for name, value in list(graph.initializers.items()):
            is_weight = name in self._weights
            arguments.append(
                scope.weight(name) if is_weight else op.Constant(value=value.const_value)
            )
            del graph.initializers[name]
            graph.inputs.append(value)
        for value in graph.outputs:
            value.shape = None
        for domain, version in self._opsets.items():
            op.builder.graph.opset_imports.setdefault(domain, version)
        outputs = op.call_inline(
            ir.Function("user", "wrapped", graph=graph, attributes=[]), *arguments
        )
        return [op.Identity(y) for y in ([outputs] if isinstance(outputs, ir.Value) else outputs)]


def _mask_like(op: Op, mask: ir.Value, formal: ir.Value) -> ir.Value:
    axes = list(range(2, rank(formal)))
    return cast(op, op.Unsqueeze(mask, axes) if axes else mask, dtype_of(formal))


def _prepared(proto: onnx.ModelProto) -> ir.Model:
    try:
        model = normalised(proto, keeps=lambda function: False)
        RemoveInitializersFromInputsPass()(model)
        if model.opset_imports[""] > OPSET:
            model = ir.from_proto(at_our_opset(ir.to_proto(model)))
    except Exception as error:
        raise Error(f"VariableLength: cannot use the graph: {error}") from error
    return model
