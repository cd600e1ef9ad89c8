"""A loss adds its targets to the graph, and returns a mean and how many items it is over."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.autodiff.prepare import prepare
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    cast,
    constant,
    dims,
    dtype_of,
    rank,
    shaped,
    size,
    vector,
)
from onnxseq.model.editor import claim
from onnxseq.model.reading import ModelSource, read_model
from onnxseq.model.signature import Port, Tree
from onnxseq.training.logits import logits_of

TARGET = "target"
CONTRASTIVE = "contrastive"


class Loss(NamedTuple):
    mean: Value
    items: Value
    targets: Sequence[Tree]


class Prediction:
    """The model that a loss is added to, and the output that it judges."""

    def __init__(self, op: Op, graph: ir.Graph, output: Port) -> None:
        self.op, self.graph, self.port = op, graph, output
        self.inputs = {str(value.name): value for value in graph.inputs}
        self.outputs = {str(value.name): value for value in graph.outputs}
        self.y = self.outputs[output.name]

    def target(
        self, name: str, dtype: ir.DataType, shape: list[Any], ragged: bool
    ) -> tuple[Value, Port]:
        """A new input. A ragged one is held to the lengths of the output."""
        op, port = self.op, Port(name, dtype.numpy(), None, ragged)
        claim(self.graph, list(port.names))
        # Sizes of its own, or onnxruntime would take it on trust that they match.
        sizes = [d if isinstance(d, int) else f"{name}_dim{i}" for i, d in enumerate(shape)]
        self.graph.inputs.append(value := ir.val(name, dtype, sizes))
        if ragged:
            self.graph.inputs.append(lengths := ir.val(port.lengths, INT64, [f"{name}_batch"]))
            own, expected = self.outputs[self.port.lengths], f"the lengths of {self.port.name}"
            wrong = checks.differs(op, op.Shape(lengths), op.Shape(own))
            lengths = checks.guard(op, lengths, wrong, f"input {name}", expected)
            wrong = checks.differs(op, lengths, own)
            value = checks.guard_tensor(op, value, wrong, f"input {name}", expected)
        shown = tuple(d if isinstance(d, int) else None for d in shape)
        return value, dataclasses.replace(port, shape=shown)

    def target_like(
        self, like: Value, dtype: ir.DataType, axes: int, padding: int | None = None
    ) -> tuple[Value, Port]:
        """The input `target`, shaped like the first `axes` of `like`, but for further `padding`."""
        op, shape = self.op, self.op.Shape(like, end=axes)
        value, port = self.target(TARGET, dtype, dims(like)[:axes], self.port.ragged)
        wrong = constant(op, False)
        if padding is not None and axes > 1:  # An output may stop at its batch's longest sequence.
            cut = shaped(op.Slice(value, [0] * axes, shape), [None] * axes)
            labels = (op.Cast(op.Not(op.Equal(x, padding)), to=INT64) for x in (value, cut))
            value, wrong = cut, checks.differs(op, *(op.ReduceSum(x, keepdims=0) for x in labels))
        wrong = op.Or(wrong, checks.differs(op, op.Shape(value), shape))
        expected = f"the shape of {self.port.name}" + " without its last axis" * (axes < rank(like))
        value = checks.guard_tensor(op, value, wrong, f"input {TARGET}", expected)
        return shaped(value, dims(like)[:axes]), port


def mean_of(op: Op, terms: Value, count: Value, *targets: Tree) -> Loss:
    count = op.Cast(count, to=FLOAT)
    total = cast(op, op.ReduceSum(terms, keepdims=0), FLOAT)
    return Loss(op.Div(total, op.Max(count, 1.0)), count, targets)


def cross_entropy(prediction: Prediction, ignore_label: int | None) -> Loss:
    op, logits = prediction.op, logits_of(prediction.op, prediction.y, "Softmax")
    if rank(logits) < 1 + prediction.port.ragged:
        raise Error(
            f"cross_entropy: expected a score per class on the last axis of {prediction.port.name}"
        )
    labels, port = prediction.target_like(logits, INT64, rank(logits) - 1, ignore_label)
    counted = (
        op.Not(op.Equal(labels, ignore_label))
        if ignore_label is not None
        else op.Equal(labels, labels)
    )
    labels, classes = op.Where(counted, labels, 0), dims(logits)[-1]
    wrong = op.Or(op.Less(labels, 0), op.GreaterOrEqual(labels, op.Squeeze(size(op, logits, -1))))
    last = classes - 1 if isinstance(classes, int) else "the last class"
    labels = checks.guard(op, labels, wrong, "cross_entropy", f"labels from 0 to {last}")
    picked = op.GatherElements(op.LogSoftmax(logits), op.Unsqueeze(labels, [-1]), axis=-1)
    terms = op.Where(op.Unsqueeze(counted, [-1]), op.Neg(picked), 0.0)
    return mean_of(op, terms, op.ReduceSum(op.Cast(counted, to=INT64), keepdims=0), port)


def binary_cross_entropy(prediction: Prediction) -> Loss:
    op, logits = prediction.op, logits_of(prediction.op, prediction.y, "Sigmoid")
    target, port = prediction.target_like(logits, dtype_of(logits), rank(logits))
    wrong = op.Not(op.And(op.GreaterOrEqual(target, 0.0), op.LessOrEqual(target, 1.0)))
    target = checks.guard_tensor(op, target, wrong, "binary_cross_entropy", "labels from 0 to 1")
    return mean_of(op, op.Sub(op.Softplus(logits), op.Mul(logits, target)), op.Size(logits), port)


def squared_error(prediction: Prediction) -> Loss:
    op, y = prediction.op, prediction.y
    target, port = prediction.target_like(y, dtype_of(y), rank(y))
    error = op.Sub(y, target)
    return mean_of(op, op.Mul(error, error), op.Size(y), port)


def own_graph(prediction: Prediction, source: ModelSource) -> Loss:
    """Inputs that are named like the model's outputs or inputs get those. The rest are targets."""
    op, model = prediction.op, prepare(read_model(source))
    graph, result = model.graph, model.graph.outputs[0]
    if len(graph.outputs) != 1 or result.shape is None or any(d != 1 for d in result.shape):
        raise Error("expected a loss graph with one output, a single number")
    given = [x for x in graph.inputs if not x.is_initializer()]
    if not any(x.name in prediction.outputs for x in given):
        raise Error(
            f"expected a loss graph with an input named like one of {', '.join(prediction.outputs)}"
        )
    names, actual, targets = {x.name for x in given}, {}, []
    for formal in given:
        name = str(formal.name)
        if name in prediction.outputs:
            actual[name] = prediction.outputs[name]
        elif name in prediction.inputs:
            actual[name] = _taken_as(op, prediction.inputs[name], formal)
        elif name.removesuffix("_lengths") not in names - {name}:
            ragged = f"{name}_lengths" in names and prediction.port.ragged
            actual[name], port = prediction.target(name, dtype_of(formal), dims(formal), ragged)
            targets.append(port)
    actual |= {str(x.name): x for x in prediction.graph.inputs if x.name in names - actual.keys()}
    graph.inputs[:] = given
    for name, value in list(graph.initializers.items()):
        actual[name] = op.Constant(value=graph.initializers.pop(name).const_value)
        graph.inputs.append(value)
    for value in (y for node in graph for y in node.outputs if y.shape is not None):
        # Its symbols are its own.
        shaped(value, [d if isinstance(d, int) else None for d in dims(value)])
    function = ir.Function("user", "loss", graph=graph, attributes=[])
    total = op.call_inline(function, *(actual[str(x.name)] for x in graph.inputs))
    op.functions.update(model.functions)
    mean = shaped(op.Reshape(cast(op, total, FLOAT), vector(op)), [])
    return Loss(mean, op.Constant(value_float=1.0), targets)


def _taken_as(op: Op, x: Value, formal: Value) -> Value:
    """A mask of integers or flags serves a loss that takes floats."""
    has_rank = x.shape is None or formal.shape is None or rank(x) == rank(formal)
    if not has_rank or (x.dtype != formal.dtype and not dtype_of(formal).is_floating_point()):
        raise Error(
            f"the loss takes {x.name} as {formal.type}{formal.shape}, "
            f"and the model as {x.type}{x.shape}"
        )
    return cast(op, x, dtype_of(formal))


BUILT_IN: dict[str, Callable[..., Loss]] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
    "squared_error": squared_error,
}
