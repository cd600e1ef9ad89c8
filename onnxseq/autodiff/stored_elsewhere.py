"""Makes initializers of the weights that a model keeps in Constant nodes and in subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import onnx
import onnx_ir as ir

from onnxseq.autodiff.sweep import Path
from onnxseq.autodiff.weights import may_be_weight
from onnxseq.errors import Error
from onnxseq.model.constants import stored_tensor
from onnxseq.model.nodes import kind, needed

_BIAS = {("Conv", 2), ("ConvTranspose", 2), ("Gemm", 2)}


def with_weights_gathered(
    proto: onnx.ModelProto, names: Collection[str] | None = None
) -> onnx.ModelProto:
    """Those of these `names`, or else the ones that count as weights. With none, `proto` itself."""
    try:
        model = ir.from_proto(proto)
        model.graph.sort()
    except Exception as error:
        raise Error(f"the model is malformed: {error.__cause__ or error}") from error
    graph, found = model.graph, list(_stored_elsewhere(model))
    _name_apart(model, found)
    chosen = _weights(graph, found) if names is None else [x for x in found if x.name in names]
    for value in chosen:
        weight = ir.val(str(value.name), const_value=value.const_value)
        value.replace_all_uses_with(weight)
        if (node := value.producer()) is not None:
            node.graph.remove(node)  # type: ignore[union-attr]
        else:
            del value.graph.initializers[str(value.name)]  # type: ignore[union-attr]
        graph.register_initializer(weight)
    model.ir_version = max(model.ir_version, 4)  # Before, each would have to be an input too.
    return ir.to_proto(model) if chosen else proto


def _stored_elsewhere(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        stored = [] if graph is model.graph else list(graph.initializers.values())
        for value in stored + [node.outputs[0] for node in graph if kind(node) == "Constant"]:
            tensor, is_port = (
                stored_tensor(value),
                value.is_graph_input() or value.is_graph_output(),
            )
            if tensor is not None and tensor.dtype.is_floating_point() and not is_port:
                # A copy, since naming the tensor would change the caller's model.
                value.const_value = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
                yield value


def _weights(graph: ir.Graph, found: list[ir.Value]) -> list[ir.Value]:
    """Beside initializers, Constant nodes hold an exporter's masks and tables, and no weights."""
    own = [value for value in graph.initializers.values() if may_be_weight(value)]
    path, found = Path(graph, own, graph.outputs), list(filter(may_be_weight, found))
    if path.values.intersection(own):
        crossed = {x for node in path.nodes for x in needed(node)}
        return [x for x in found if x.producer() is None and x in crossed]
    # A lone number in a Constant is nearly always a setting, such as an epsilon.
    found = [
        x
        for x in found
        if x.producer() is None
        or x.shape != ir.Shape([1] * len(x.shape or ()))
        or any((kind(node), place) in _BIAS for node, place in x.uses())
    ]
    acting = Path(graph, found, graph.outputs).values
    return [x for x in found if x in acting or x.graph is not graph]


def _name_apart(model: ir.Model, found: list[ir.Value]) -> None:
    """Two subgraphs may use one name, and an initializer's has to be free in all of them."""
    values = [
        value
        for graph in model.graphs()
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(y for n in graph for y in n.outputs),
        )
    ]
    taken, contested = {value.name for value in values}, {value.name for value in found}
    outermost = [value for value in values if value.graph is model.graph]
    seen: set[str | None] = set()
    for value in dict.fromkeys((*outermost, *found, *values)):
        if value.name in seen and value.name in contested:
            names = (f"{value.name}_{number}" for number in itertools.count(1))
            value.name = next(name for name in names if name not in taken)
            taken.add(value.name)
        seen.add(value.name)
