"""Classes that arrange other layers."""

from __future__ import annotations

from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.layer import SavedLayer, shared
from onnxseq.convert.saved.module import GRAPH_INPUT, Wire
from onnxseq.convert.saved.tables import entries, entry, join
from onnxseq.graph.building import dims, reshape, vector
from onnxseq.nn.flow import Flow, Flows, Refusal


@shared.rule("Identity", "Input", "Contiguous")
def identity(layer: SavedLayer, x: Flows) -> Flows:
    return x


@shared.rule("Sequential")
def sequential(layer: SavedLayer, x: Flows) -> Flows:
    for index in range(len(layer.children)):
        x = layer.run(index, x)
    return x


def decorator(layer: SavedLayer, x: Flows) -> Flows:
    """For a class whose work is all done by its one child."""
    return layer.run(0, x)


@shared.rule("ConcatTable")
def concat_table(layer: SavedLayer, x: Flows) -> Flows:
    return tuple(layer.run(index, x) for index in range(len(layer.children)))


@shared.rule("ParallelTable")
def parallel_table(layer: SavedLayer, x: Flows) -> Flows:
    """Both frameworks ignore entries beyond the last layer."""
    count = len(layer.children)
    if not isinstance(x, Flow) and len(x) < count:
        raise Refusal(f"expected a table of {count} entries, got {len(x)}")
    return tuple(layer.run(index, entry(layer, x, index)) for index in range(count))


@shared.rule("Concat")
def concat(layer: SavedLayer, x: Flows) -> Flows:
    layer.child()
    parts = [layer.tensor(part) for part in entries(layer, concat_table(layer, x))]
    return join(layer, parts, layer.module.integer("dimension"))


@shared.rule("gModule", "StaticGraph")
def graph(layer: SavedLayer, x: Flows) -> Flows:
    results = {GRAPH_INPUT: x}

    def follow(wire: Wire) -> Flows:
        source = results[wire.node]
        return source if wire.entry is None else entry(layer, source, wire.entry)

    for position, node in enumerate(layer.module.nodes):
        inputs = tuple(map(follow, node.inputs))
        x = inputs[0] if len(inputs) == 1 else inputs
        results[position] = x = x if node.child is None else layer.run(node.child, x)
    if len(results) == 1:
        raise Refusal("expected the file to give its nodes")
    return x


def on_rows(layer: SavedLayer, x: Flow, axes: int) -> Flow:
    """Applies the child with the first `axes` axes of `x` made one, and parts them again."""
    flat = sizes.rows(layer.scope, x, axes)
    return from_rows(layer, layer.tensor(layer.run(0, flat)), x, axes)


def from_rows(layer: SavedLayer, y: Flow, like: Flow, axes: int) -> Flow:
    op, start, end = layer.op, like.stacked, like.stacked + axes
    counts = {
        sizes.in_example(layer.scope, n) for n in (sizes.product(like.shape[:axes]), *y.shape[:1])
    }
    if y.stacked != like.stacked or not y.rank or len(counts - {None}) > 1:
        raise Refusal("expected its layer to return one row for each row that it takes")
    shape = vector(op, op.Shape(like.value, end=end), op.Shape(y.value, start=start + 1))
    return like.holding(reshape(op, y.value, shape, [*dims(like.value)[:end], *y.shape[1:]]))
