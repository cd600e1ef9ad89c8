"""Classes that arrange other layers."""

from __future__ import annotations

from onnxseq.convert.saved import sizes
from onnxseq.convert.saved.module import GRAPH_INPUT, Wire
from onnxseq.convert.saved.site import Site, shared
from onnxseq.convert.saved.tables import entries, entry, join
from onnxseq.graph.building import dims, reshape, vector
from onnxseq.nn.flow import Flow, Refusal, Tree


@shared("Identity", "Input", "Contiguous")
def identity(site: Site, x: Tree) -> Tree:
    return x


@shared("Sequential")
def sequential(site: Site, x: Tree) -> Tree:
    for index in range(len(site.children)):
        x = site.run(index, x)
    return x


def decorator(site: Site, x: Tree) -> Tree:
    """For a class whose work is all done by its one child."""
    return site.run(0, x)


@shared("ConcatTable")
def concat_table(site: Site, x: Tree) -> Tree:
    return tuple(site.run(index, x) for index in range(len(site.children)))


@shared("ParallelTable")
def parallel_table(site: Site, x: Tree) -> Tree:
    """Both frameworks ignore entries beyond the last layer."""
    count = len(site.children)
    if not isinstance(x, Flow) and len(x) < count:
        raise Refusal(f"expected a table of {count} entries, got {len(x)}")
    return tuple(site.run(index, entry(site, x, index)) for index in range(count))


@shared("Concat")
def concat(site: Site, x: Tree) -> Tree:
    site.child()
    parts = [site.tensor(part) for part in entries(site, concat_table(site, x))]
    return join(site, parts, site.module.integer("dimension"))


@shared("gModule", "StaticGraph")
def graph(site: Site, x: Tree) -> Tree:
    results = {GRAPH_INPUT: x}

    def follow(wire: Wire) -> Tree:
        source = results[wire.node]
        return source if wire.entry is None else entry(site, source, wire.entry)

    for position, node in enumerate(site.module.nodes):
        inputs = tuple(map(follow, node.inputs))
        x = inputs[0] if len(inputs) == 1 else inputs
        results[position] = x = x if node.child is None else site.run(node.child, x)
    if len(results) == 1:
        raise Refusal("expected the file to give its nodes")
    return x


def on_rows(site: Site, x: Flow, axes: int) -> Flow:
    """Applies the child with the first `axes` axes of `x` made one, and parts them again."""
    flat = sizes.rows(site.scope, x, axes)
    return from_rows(site, site.tensor(site.run(0, flat)), x, axes)


def from_rows(site: Site, y: Flow, like: Flow, axes: int) -> Flow:
    op, start, end = site.op, like.stacked, like.stacked + axes
    counts = {
        sizes.in_example(site.scope, n) for n in (sizes.product(like.shape[:axes]), *y.shape[:1])
    }
    if y.stacked != like.stacked or not y.rank or len(counts - {None}) > 1:
        raise Refusal("expected its layer to return one row for each row that it takes")
    shape = vector(op, op.Shape(like.value, end=end), op.Shape(y.value, start=start + 1))
    return like.holding(reshape(op, y.value, shape, [*dims(like.value)[:end], *y.shape[1:]]))
