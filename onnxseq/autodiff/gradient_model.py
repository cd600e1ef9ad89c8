"""A model that also computes its gradients."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnxseq.autodiff.prepare import for_backward, prepare
from onnxseq.autodiff.registry import is_float
from onnxseq.autodiff.stored_elsewhere import with_weights_gathered
from onnxseq.autodiff.sweep import backward
from onnxseq.autodiff.weights import weights_of
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import Op, zeros_like
from onnxseq.graph.emit import tidy
from onnxseq.model.editor import claim, editing
from onnxseq.runtime.gradient_io import SUFFIX, GradientPorts


def gradient_model(
    proto: onnx.ModelProto, wrt: Iterable[str] | str | None, *, and_inputs: bool = False
) -> onnx.ModelProto:
    wrt = None if wrt is None else list(dict.fromkeys([wrt] if isinstance(wrt, str) else wrt))
    model = prepare(with_weights_gathered(proto, wrt))
    graph = model.graph
    names = list(dict.fromkeys(str(y.name) for y in graph.outputs if is_float(y)))
    if not names:
        raise Error("the model has no float output to differentiate")
    sources = _sources(model, wrt, and_inputs)
    ports = GradientPorts(tuple(names), tuple(str(source.name) for source in sources))
    if both := set(ports.outputs) & set(ports.wrt):
        raise Error(
            f"{', '.join(both)} is both an output and in wrt, so its _grad name is ambiguous"
        )
    claim(graph, [name + SUFFIX for name in (*ports.outputs, *ports.wrt)])

    path = for_backward(model, sources, names)
    outputs = {y.name: y for y in graph.outputs}
    given = [ir.Value(name=n + SUFFIX, type=outputs[n].type, shape=outputs[n].shape) for n in names]
    with editing(model, "grad") as op:
        seeds = {
            outputs[n]: _checked(op, dy, outputs[n]) for n, dy in zip(names, given, strict=True)
        }
        grads = backward(op, path, seeds)
        results = [op.Identity(grads[x]) if x in grads else zeros_like(op, x) for x in sources]
    for source, result in zip(sources, results, strict=True):
        result.name, result.type, result.shape = f"{source.name}{SUFFIX}", source.type, source.shape
    graph.inputs.extend(given)
    graph.outputs.extend(results)
    model.metadata_props.update(ports.to_metadata())
    tidy(model)
    return ir.to_proto(model)


def _sources(model: ir.Model, names: list[str] | None, and_inputs: bool) -> list[ir.Value]:
    graph = model.graph
    if names is None:
        inputs = [x for x in graph.inputs if and_inputs and is_float(x) and not x.is_initializer()]
        if found := inputs + weights_of(model, filter(is_float, graph.outputs)):
            return found
        raise Error("the model has no weights: name the inputs to differentiate by in wrt")
    known = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    for name in names:
        if name not in known:
            listed = ", ".join(str(x.name) for x in graph.inputs)
            raise Error(f"wrt: {name!r} is neither an initializer nor one of the inputs {listed}")
        if not is_float(known[name]):
            raise Error(f"wrt: {name} has type {known[name].type}, and only floats have gradients")
    if not names:
        raise Error("wrt is empty")
    return [known[name] for name in names]


def _checked(op: Op, dy: ir.Value, y: ir.Value) -> ir.Value:
    """Broadcasting would let a gradient of the wrong shape through."""
    if y.shape is None:
        raise Error(f"the rank of output {y.name} is neither declared nor inferable")
    wrong = checks.differs(op, op.Shape(dy), op.Shape(y))
    return checks.guard_tensor(op, dy, wrong, f"input {dy.name}", f"the shape of {y.name}")
