"""Adds nodes to a model that exists already."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.graph.building import Op
from onnxseq.graph.emit import attach_bodies, new_builder


def names_in(graph: ir.Graph) -> dict[str | None, ir.Value]:
    values = [v for node in RecursiveGraphIterator(graph) for v in node.outputs]
    return {value.name: value for value in (*values, *graph.initializers.values(), *graph.inputs)}


@contextmanager
def extending(model: ir.Model, prefix: str, before: ir.Node | None = None) -> Iterator[Op]:
    """A builder whose nodes may use the model's values, and join it under names of their own.

    Literals join as Constant nodes, so that the model's initializers stay its weights.
    """
    op = new_builder()
    yield op
    side, graph = op.builder.graph, model.graph
    literals = [side.initializers.pop(name) for name in list(side.initializers)]
    nodes = [ir.node("Constant", [], {"value": v.const_value}, outputs=[v]) for v in literals]
    built = list(side)
    side.remove(built)
    # Numbers are counted per model, so that many small extensions stay linear in time.
    if "taken" not in model.meta:
        model.meta["taken"], model.meta["numbers"] = set(names_in(graph)), itertools.count()
    fresh = (
        f"{prefix}/{n}" for n in model.meta["numbers"] if f"{prefix}/{n}" not in model.meta["taken"]
    )
    for node in nodes + built:
        for value in node.outputs:
            value.name = next(fresh)
    if before is None:
        graph.extend(nodes + built)
    else:
        graph.insert_before(before, nodes + built)
    attach_bodies(model, op)


def replace(node: ir.Node, results: list[ir.Value]) -> None:
    """Gives the uses and names of a node's outputs to `results`, and removes it."""
    assert node.graph is not None
    for old, new in zip(node.outputs, results, strict=False):
        if old.name:
            new.name, new.type = old.name, old.type or new.type
            new.shape = new.shape if old.shape is None else old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def claim(graph: ir.Graph, names: list[str]) -> None:
    """Makes sure that new inputs and outputs can have these names."""
    taken = names_in(graph)
    for name in names:
        if (value := taken.get(name)) is None:
            continue
        if value.is_graph_input() or value.is_graph_output() or value.is_initializer():
            raise Error(f"the name {name} is needed, and the model uses it already")
        value.name = next(f"{name}_{n}" for n in itertools.count() if f"{name}_{n}" not in taken)
