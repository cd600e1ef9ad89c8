"""The one way to change a model that exists already."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.graph.building import OPSET, Op
from onnxseq.graph.checks import failed_check
from onnxseq.graph.emit import attach_bodies, is_literal, new_builder
from onnxseq.model.nodes import is_used
from onnxseq.model.protos import copied
from onnxseq.model.weight_store import store_weights


@contextmanager
def editing(model: ir.Model, prefix: str, before: ir.Node | None = None) -> Iterator[Op]:
    """A builder whose nodes may use the model's values, and join it under names that are free.

    With `before`, they go there and the graph is not sorted, so many small edits take linear time.
    """
    op, graph = new_builder(), model.graph
    draft = op.builder.graph
    draft.meta.update(handed_out=[], replaced=[])
    yield op
    built, stored = list(draft), list(draft.initializers.values())
    draft.remove(built)
    draft.initializers.clear()
    # Literals join as nodes, so that the model's initializers stay its weights.
    literals = [value for value in stored if is_literal(value)]
    nodes = [ir.node("Constant", [], {"value": v.const_value}, outputs=[v]) for v in literals]
    nodes += built
    free = _free_names(model, prefix)
    for value in (value for value in stored if value.producer() is None):
        value.name = next(free)
        graph.register_initializer(value)
    for node in nodes:
        if "is_copy" not in node.meta and not failed_check(node.name or ""):
            node.name = next(free)
        for value in node.outputs:
            value.name = next(free)
    if before is None:
        graph.extend(nodes)
    else:
        graph.insert_before(before, nodes)
    for old, new in draft.meta["handed_out"]:
        _swap_output(graph, old, new)
    graph.remove(draft.meta["replaced"], safe=True)
    attach_bodies(model, op)
    for function in op.functions.values():
        # Later opsets only add types to the operators that bodies use.
        function.opset_imports[""] = max(OPSET, model.opset_imports[""])
    if before is None:
        graph.sort()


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
        overload=node.overload,
        num_outputs=len(node.outputs),
        name=node.name,
        doc_string=node.doc_string,
        metadata_props=dict(node.metadata_props),
    )
    copy.meta["is_copy"] = True
    op.builder.graph.append(copy)
    return list(copy.outputs)


def splice(op: Op, graph: ir.Graph, arguments: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
    """Empties `graph` into the builder's, with `arguments` for its inputs. Gives its outputs."""
    given = dict(arguments)
    for value in graph.initializers.values():
        given.setdefault(value, op.Constant(value=value.const_value))
    for formal, actual in given.items():
        for node, index in list(formal.uses()):
            node.replace_input_with(index, actual)
    nodes, results = list(graph), [given.get(y, y) for y in graph.outputs]
    graph.outputs.clear()
    graph.remove(nodes)
    op.builder.graph.extend(nodes)
    return results


def name_after(new: ir.Value, old: ir.Node | None) -> None:
    """Gives the node behind `new` the name by which users know the one that it replaces."""
    if (node := new.producer()) and old and old.name:
        node.name, node.meta["is_copy"] = old.name, True


def take_over(op: Op, old: ir.Value, new: ir.Value) -> ir.Value:
    """Has `new` stand for `old` from now on."""
    if old.is_graph_output():
        hand_out(op, old, new)
    for node, index in list(old.uses()):
        node.replace_input_with(index, new)
    return new


def hand_out(op: Op, old: ir.Value, new: ir.Value) -> None:
    """Makes `new` the graph's output in place of `old`, under the same name and description."""
    op.builder.graph.meta["handed_out"].append((old, op.Identity(new)))


def replace(op: Op, node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Has `results` stand for the node's outputs, and removes it."""
    for old, new in zip(node.outputs, results, strict=False):
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        take_over(op, old, new)
    op.builder.graph.meta["replaced"].append(node)


def claim(graph: ir.Graph, names: Iterable[str]) -> None:
    """Makes sure that new inputs and outputs can have these names."""
    taken = _values_by_name(graph)
    for name in names:
        if (value := taken.get(name)) is None:
            continue
        if value.is_graph_input() or value.is_graph_output() or value.is_initializer():
            raise Error(f"the name {name} is needed, and the model uses it already")
        value.name = next(f"{name}_{n}" for n in itertools.count() if f"{name}_{n}" not in taken)


def drop_unused(model: ir.Model | ir.Graph, keep: Iterable[ir.Value] = ()) -> None:
    """Unlike onnx_ir's pass, it can spare values that nothing reads yet."""
    graph, kept = model.graph if isinstance(model, ir.Model) else model, set(keep)
    for node in reversed(list(graph)):
        if not any(is_used(output) or output in kept for output in node.outputs):
            graph.remove(node, safe=True)


def exposing(model: onnx.ModelProto | ir.Model, names: Iterable[str]) -> onnx.ModelProto:
    """A copy in which these inner values are outputs too."""
    if isinstance(model, ir.Model):
        store_weights(model)
        exposed = ir.to_proto(model)
    else:
        exposed = copied(model)
    graph = exposed.graph
    declared = {info.name: info for info in graph.value_info}
    listed = {output.name for output in graph.output}
    for name in (name for name in dict.fromkeys(names) if name not in listed):
        graph.output.append(declared.get(name, onnx.ValueInfoProto(name=name)))
    return exposed


def _swap_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    for place in [place for place, output in enumerate(graph.outputs) if output is old]:
        graph.outputs[place] = new
    old.name, new.name = new.name, old.name
    new.type, new.doc_string = old.type or new.type, old.doc_string
    new.shape = new.shape if old.shape is None else old.shape
    new.metadata_props.update(old.metadata_props)


def _values_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    values = [v for node in RecursiveGraphIterator(graph) for v in node.outputs]
    return {value.name: value for value in (*values, *graph.initializers.values(), *graph.inputs)}


def _free_names(model: ir.Model, prefix: str) -> Iterator[str]:
    if "taken" not in model.meta:
        model.meta["taken"] = {*_values_by_name(model.graph), *(n.name for n in model.graph)}
        model.meta["numbers"] = itertools.count()
    names = (f"{prefix}/{number}" for number in model.meta["numbers"])
    return (name for name in names if name not in model.meta["taken"])
