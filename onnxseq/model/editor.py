"""Reading and changing someone else's graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.graph.building import OPSET, Op
from onnxseq.graph.emit import attach_bodies, new_builder


class Left(Exception):
    """Says why a node stays as it is."""


def copy_of(
    op: Op, node: ir.Node, inputs: Sequence[ir.Value | None], changes: Mapping[str, int] = {}
) -> list[ir.Value]:
    """The same node on other inputs. It takes over the name, since it replaces the original."""
    attributes = {**node.attributes, **{name: ir.AttrInt64(name, v) for name, v in changes.items()}}
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        attributes.values(),
        num_outputs=len(node.outputs),
        name=node.name,
        doc_string=node.doc_string,
        metadata_props=dict(node.metadata_props),
    )
    copy.meta["original"] = node
    op.builder.graph.append(copy)
    return list(copy.outputs)


def take_over(op: Op, old: ir.Value, new: ir.Value) -> ir.Value:
    """Has `new` stand for `old` from now on."""
    if old.is_graph_output():
        hand_out(op, old, new)
    for node, index in list(old.uses()):
        node.replace_input_with(index, new)
    return new


def hand_out(op: Op, old: ir.Value, new: ir.Value) -> ir.Value:
    """Makes `new` the graph's output in place of `old`, under the same name and description."""
    assert old.graph is not None
    result, outputs = op.Identity(new), old.graph.outputs
    result.meta["output"] = (old, [i for i, output in enumerate(outputs) if output is old])
    return result


@contextmanager
def editing(model: ir.Model) -> Iterator[Op]:
    """A builder whose nodes join the model's graph afterwards, under names that are free."""
    op, graph = new_builder(), model.graph
    yield op
    draft = op.builder.graph
    nodes, constants = list(draft), list(draft.initializers.values())
    draft.remove(nodes)
    draft.initializers.clear()
    taken = {value.name for node in RecursiveGraphIterator(graph) for value in node.outputs}
    taken |= {node.name for node in graph}
    taken |= {value.name for value in (*graph.inputs, *graph.initializers.values())}
    free = (name for n in itertools.count() if (name := f"pack/{n}") not in taken)
    for value in constants:
        value.name = next(free)
        graph.register_initializer(value)
    for node in nodes:
        if "original" not in node.meta and "onnxseq check" not in (node.name or ""):
            node.name = next(free)
        for value in node.outputs:
            value.name = next(free)
    graph.extend(nodes)
    for value in (value for node in nodes for value in node.outputs if "output" in value.meta):
        old, places = value.meta.pop("output")
        for place in places:
            graph.outputs[place] = value
        old.name, value.name = value.name, old.name
        value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
        value.metadata_props.update(old.metadata_props)
    attach_bodies(model, op)
    for function in op.functions.values():
        # Later opsets only add types to the operators that bodies use.
        function.opset_imports[""] = max(OPSET, model.opset_imports[""])
    graph.sort()
