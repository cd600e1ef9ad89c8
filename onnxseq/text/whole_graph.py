"""Puts our inputs before a transformer's graph, and the pooling or the activation after it."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.graph.building import FLOAT, INT64, Op, constant, dtype_of, full, size, vector
from onnxseq.model.editor import claim, drop_unused, editing
from onnxseq.model.finishing import tidy_keeping_inputs
from onnxseq.model.normalise import normalised_for_later
from onnxseq.model.signature import METADATA_KEY
from onnxseq.model.weight_store import store_weights
from onnxseq.text.modules import Pooling, Steps, activated
from onnxseq.text.recipe import Recipe
from onnxseq.text.settings import (
    EMBEDDING,
    IDS,
    LOGITS,
    MASK,
    PROMPT_TOKENS,
    SCORES,
    TYPES,
    UNNORMALIZED,
    Settings,
    Task,
)

STATES = "last_hidden_state"
_GRID = ["batch", "steps"]


def result_among(outputs: list[str], task: Task) -> str | None:
    """The output to go on from. A file that was made for another task has none."""
    wanted = (STATES, "token_embeddings") if task == "embed" else (LOGITS,)
    known = {STATES, "token_embeddings", LOGITS, EMBEDDING, "start_logits", "pooler_output"}
    unnamed = outputs[0] if outputs[0] not in known else None
    return next((name for name in wanted if name in outputs), unnamed)


def whole_graph(source: onnx.ModelProto, recipe: Recipe, settings: Settings) -> onnx.ModelProto:
    model = normalised_for_later(source)
    graph = model.graph
    name = result_among([str(y.name) for y in graph.outputs], recipe.task)
    result = next(y for y in graph.outputs if y.name == name)
    rank = 2 if recipe.task == "classify" else 3
    if result.shape is not None and len(result.shape) != rank:
        raise Error(f"expected the model's output {name} to have {rank} axes, got {result.shape}")
    theirs = [x for x in graph.inputs if not x.is_initializer()]
    if IDS not in (names := [x.name for x in theirs]):
        raise Error(f"expected the ONNX file to take {IDS}, got {', '.join(map(str, names))}")
    ours = {name: ir.val(name, INT64, _GRID) for name in (IDS, MASK, *[TYPES] * (TYPES in names))}
    if not settings.pools_prompt:
        ours[PROMPT_TOKENS] = ir.val(PROMPT_TOKENS, INT64, [])
    with editing(model, "text") as op:
        places = op.CumSum(ours[MASK], constant(op, 1, INT64))
        for x in theirs:
            x.replace_all_uses_with(_made(op, x, ours, places, recipe.first_position))
        if result.dtype != FLOAT:
            result = op.Cast(result, to=FLOAT)
        outputs = _ends(op, result, ours, places, recipe, settings)
        outputs = {name: op.Identity(y) for name, y in outputs.items()}
    graph.outputs.clear()
    for x in theirs:
        graph.inputs.remove(x)
    claim(graph, [*ours, *outputs])
    graph.inputs.extend(ours.values())
    if default := ours.get(PROMPT_TOKENS):
        default.const_value = ir.tensor(0, INT64, PROMPT_TOKENS)
        graph.register_initializer(default)
    sizes = [*_GRID[: 1 + (recipe.task == "tag")], len(settings.labels) or "width"]
    for name, y in outputs.items():
        y.name, y.type, y.shape = name, ir.TensorType(FLOAT), ir.Shape(sizes)
        graph.outputs.append(y)
    model.metadata_props.pop(METADATA_KEY, None)
    drop_unused(model)
    tidy_keeping_inputs(model)
    store_weights(model)
    return ir.to_proto(model)


def _made(op: Op, x: ir.Value, ours: dict[str, ir.Value], places: ir.Value, first: int) -> ir.Value:
    """What one of the transformer's inputs gets."""
    name, shape = str(x.name), list(x.shape or ())
    if name in (IDS, MASK, TYPES):
        return ours[name] if x.dtype == INT64 else op.Cast(ours[name], to=dtype_of(x))
    if name == "position_ids":
        return op.Cast(op.Max(op.Add(places, first - 1), 0), to=dtype_of(x))
    match shape:
        case [_, int(heads), _, int(width)] if name.startswith("past"):
            return full(op, vector(op, size(op, ours[IDS]), heads, 0, width), 0, dtype_of(x))
    raise Error(f"the ONNX file takes {name}, which onnxseq cannot make from a text")


def _ends(
    op: Op,
    y: ir.Value,
    inputs: dict[str, ir.Value],
    places: ir.Value,
    recipe: Recipe,
    settings: Settings,
) -> dict[str, ir.Value]:
    if recipe.task != "embed":
        is_reranker = recipe.task == "classify" and len(settings.labels) == 1
        activation = settings.rerank_activation if is_reranker else settings.classify_activation
        return {SCORES: activated(op, activation, y), LOGITS: y}
    pooled = inputs[MASK]
    if PROMPT_TOKENS in inputs:
        pooled = op.Mul(pooled, op.Cast(op.Greater(places, inputs[PROMPT_TOKENS]), to=INT64))
    for module in recipe.modules:
        before = y
        y = (
            module.pool(op, Steps(y, pooled, places))
            if isinstance(module, Pooling)
            else module(op, y)
        )
    return {EMBEDDING: y, UNNORMALIZED: before} if settings.normalize else {EMBEDDING: y}
