"""Forward, loss, backward and update as one graph, whose state comes in and goes out."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.analysis.roles import roles_of
from onnxseq.autodiff.prepare import for_backward, prepare
from onnxseq.autodiff.sweep import backward
from onnxseq.autodiff.weights import weights_of
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, INT64, Op, constant, shaped, zeros_like
from onnxseq.graph.emit import emit, tidy
from onnxseq.model import signature
from onnxseq.model.editor import claim, editing
from onnxseq.model.for_training import Notes
from onnxseq.model.reading import ModelSource
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.ops.optimizer import SumOfSquares
from onnxseq.training import contrastive, dropout, losses, path_losses
from onnxseq.training.optimizers import SGD, AdamW

METADATA_KEY = "onnxseq.step"
FORMAT_VERSION = 1
LOSS, COUNT, STEP, RATE, NEXT = "loss", "loss_count", "step", "learning_rate", "_next"
LOSSES = (*losses.BUILT_IN, losses.CONTRASTIVE, *path_losses.DECODERS)


@dataclass(frozen=True)
class Recipe:
    loss: str | ModelSource
    output: str | None
    ignore_label: int | None
    optimizer: SGD | AdamW
    clip_norm: float | None
    frozen: Sequence[str]
    seed: int
    #: Whether the sides of a contrastive loss come as one batch.
    joins_sides: bool = False
    #: Weights to train though the file has them as frozen.
    thawed: Sequence[str] = ()
    blank: int | None = None
    zero_infinity: bool = False


@dataclass
class StepGraph:
    model: onnx.ModelProto
    signature: Signature  # of the model's own inputs, then the targets
    state: dict[str, np.ndarray]  # as it starts, until a Trainer takes it
    weights: list[str]


def step_graph(source: onnx.ModelProto, recipe: Recipe) -> StepGraph:
    model = _prepared(source, recipe)
    graph, step = model.graph, ir.val(STEP, INT64, [])
    claim(graph, [STEP, RATE])
    dropout.activate(model, step, recipe.seed)
    calls, candidates = _with_loss(model, source, recipe)
    weights = _trainable(model, candidates, recipe)
    path = for_backward(model, weights, [LOSS])
    loss = graph.outputs[0]

    state: dict[str, np.ndarray] = {STEP: np.zeros((), np.int64)}
    rate, inputs = ir.val(RATE, FLOAT, []), [step]
    with editing(model, "step") as op:
        grads = backward(op, path, {loss: constant(op, 1, FLOAT)})
        gradients = [grads[w] if w in grads else zeros_like(op, w) for w in weights]
        for weight, gradient in zip(weights, gradients, strict=True):
            gradient.type, gradient.shape = weight.type, weight.shape
        results = [op.Add(step, 1)]
        update = recipe.optimizer.updater(op, rate, _scale(op, loss, gradients, recipe), results[0])
        for weight, gradient in zip(weights, gradients, strict=True):
            assert weight.const_value is not None
            state[str(weight.name)] = start = np.array(weight.const_value.numpy(), order="C")
            slots = [
                ir.val(f"{weight.name}.{s}", FLOAT, start.shape) for s in recipe.optimizer.slots
            ]
            state |= {str(slot.name): np.zeros_like(start) for slot in slots}
            inputs += [weight, *slots]
            results += update(weight, gradient, slots)
    claim(
        graph, [name + NEXT for name in state] + [str(x.name) for x in inputs if x not in weights]
    )
    _as_inputs(graph, weights)
    graph.inputs.extend([rate, *(x for x in inputs if x not in weights)])
    for given, result in zip(inputs, results, strict=True):
        result.name, result.type, result.shape = f"{given.name}{NEXT}", given.type, given.shape
    graph.outputs.extend(results)
    pairs = {name: name + NEXT for name in state}
    model.metadata_props[METADATA_KEY] = json.dumps({"version": FORMAT_VERSION, "state": pairs})
    return StepGraph(_finish(model), calls, state, [str(weight.name) for weight in weights])


def loss_graph(source: onnx.ModelProto, recipe: Recipe, weights: Sequence[str]) -> onnx.ModelProto:
    """The loss alone, without dropout, from the data and these weights."""
    model = _prepared(source, recipe)
    dropout.deactivate(model)
    _with_loss(model, source, recipe)
    _as_inputs(model.graph, [model.graph.initializers[name] for name in weights])
    return _finish(model)


def _prepared(source: onnx.ModelProto, recipe: Recipe) -> ir.Model:
    model = prepare(source)
    if recipe.loss == losses.CONTRASTIVE and not recipe.joins_sides:
        contrastive.add_second_side(model)
    return model


def _with_loss(
    model: ir.Model, source: onnx.ModelProto, recipe: Recipe
) -> tuple[Signature, list[ir.Value]]:
    """Makes the loss and its count the only outputs. Returns the model's own weights too."""
    graph, calls = model.graph, Signature.of(source)
    candidates = weights_of(model, graph.outputs, and_frozen=True)
    with editing(model, "loss") as op:
        prediction = losses.Prediction(op, graph, _judged(model, calls, recipe))
        if not isinstance(recipe.loss, str) or recipe.loss not in LOSSES:
            loss = losses.own_graph(prediction, recipe.loss)
        elif recipe.loss == losses.CONTRASTIVE and recipe.joins_sides:
            loss = contrastive.of_one_batch(prediction)
        elif recipe.loss == losses.CONTRASTIVE:
            loss = contrastive.of_two_sides(prediction, calls.inputs, roles_of(source, calls))
        elif recipe.loss == "cross_entropy":
            loss = losses.cross_entropy(prediction, recipe.ignore_label)
        elif recipe.loss == "ctc":
            loss = path_losses.ctc(prediction, source, recipe.blank, recipe.zero_infinity)
        elif recipe.loss == "crf":
            loss = path_losses.crf(prediction)
        else:
            loss = losses.BUILT_IN[recipe.loss](prediction)
        results = [op.Identity(loss.mean), op.Identity(loss.items)]
    graph.outputs.clear()
    claim(graph, [LOSS, COUNT])
    results[0].name, results[1].name = LOSS, COUNT
    graph.outputs.extend(results)
    return dataclasses.replace(calls, inputs=(*calls.inputs, *loss.targets)), candidates


def _judged(model: ir.Model, calls: Signature, recipe: Recipe) -> Port:
    name = recipe.output
    if decoded := path_losses.decoded_output(model.graph, calls, recipe.loss, name):
        return decoded
    floats = {
        p.name: p for p in leaves(calls.outputs) if p.dtype is not None and p.dtype.kind == "f"
    }
    if not floats or name not in (None, *floats):
        raise Error(f"expected a float output to train on, of these: {', '.join(floats) or 'none'}")
    return floats[name or next(iter(floats))]


def _trainable(model: ir.Model, candidates: list[ir.Value], recipe: Recipe) -> list[ir.Value]:
    names, frozen = [str(weight.name) for weight in candidates], recipe.frozen
    exported = set(Notes.of(model.metadata_props).frozen) - set(recipe.thawed)

    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    for pattern in frozen:
        if not any(matches(name, pattern) for name in (*names, *exported)):
            raise Error(f"frozen: no weight matches {pattern!r}. The names are: {', '.join(names)}")
    acting = weights_of(model, model.graph.outputs, and_frozen=True)
    acting = [weight for weight in acting if weight.name not in exported]
    weights = [
        w for w in candidates if w in acting and not any(matches(str(w.name), p) for p in frozen)
    ]
    if not weights:
        why = ". Those that PyTorch had frozen at the export stay so" * bool(exported)
        raise Error(
            f"there is nothing to train: no weight that is not frozen acts on the loss{why}"
        )
    if others := [f"{w.name} ({w.dtype})" for w in weights if w.dtype != FLOAT]:
        raise Error(f"expected float32 weights, or others to be frozen, got {', '.join(others)}")
    return weights


def _scale(op: Op, loss: ir.Value, gradients: list[ir.Value], recipe: Recipe) -> ir.Value:
    """What clipping multiplies the gradients by. Updates wait for it, and so for its checks."""
    norm = op.Sqrt(reduce(op.Add, (emit(op, SumOfSquares(), gradient) for gradient in gradients)))
    finite_loss = "a finite loss" + path_losses.advice(recipe.loss)
    for is_loss, what in (True, finite_loss), (False, "finite gradients"):
        wrong = op.Not(op.Less(op.Abs(loss if is_loss else norm), np.inf))
        norm = checks.guard_tensor(op, shaped(norm, []), wrong, "the training step", what)
    return op.Min(op.Div(recipe.clip_norm or np.inf, op.Add(norm, 1e-6)), 1.0)


def _as_inputs(graph: ir.Graph, weights: Sequence[ir.Value]) -> None:
    for weight in weights:
        del graph.initializers[str(weight.name)]
        weight.const_value = None
        if not weight.is_graph_input():
            graph.inputs.append(weight)


def _finish(model: ir.Model) -> onnx.ModelProto:
    model.metadata_props.pop(signature.METADATA_KEY, None)
    tidy(model)
    return ir.to_proto(model)
