"""Which operators treat each position by itself, and how they run on a packed tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.calls import works_on_last_axis
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import (
    BATCH,
    STEPS,
    Axis,
    Layout,
    Sizes,
    features,
    is_kept,
    packed_axis,
)
from onnxseq.graph.building import FLOAT
from onnxseq.model.for_training import is_idle
from onnxseq.model.nodes import (
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    attribute,
    kind,
    microsoft,
    operands,
)
from onnxseq.model.rule_table import RuleTable
from onnxseq.model.windows import Window
from onnxseq.packing.match.packable import Copy, Cut, Packable, Pointwise, Rotation, Scaling, View
from onnxseq.packing.match.slides import filter_windows

_IN_BLOCKS = ("MatMulNBits", "MatMulBnb4")  # Their attributes give the shape of their weights.


class Site:
    """A node, with what is known of the layouts before it."""

    def __init__(
        self, node: ir.Node, known: Mapping[ir.Value, Layout], facts: Facts, sizes: Sizes
    ) -> None:
        self.node, self.known, self.facts, self.sizes = node, known, facts, sizes
        self.inputs: list[Any] = list(node.inputs)
        self.shape = facts.dims(node.outputs[0])
        #: Of the first input, or empty.
        self.layout = known.get(self.inputs[0], ())

    def resized(self, layout: Layout, output: int = 0) -> Layout:
        """`layout`, with the feature sizes that an output has."""
        shape = self.facts.shape(self.node.outputs[output]) or ()
        return tuple(
            a if a.symbols else Axis("", fixed(n) or 0) for a, n in zip(layout, shape, strict=False)
        )

    def weights(self, start: int) -> bool:
        return all(x is None or self.facts.is_weight(x) for x in self.inputs[start:])

    def same_node(
        self,
        reads: Mapping[int, Layout],
        results: Sequence[Layout | None],
        axes: tuple[int, Sequence[int]] | None = None,
        **changes: int,
    ) -> Copy:
        """The node as it is, but for its packed inputs, an input of axes, and attributes."""
        values = [(self.inputs[index], layout) for index, layout in reads.items()]
        return Copy(self.node, values, results, list(reads), changes, axes)


Rule = Callable[[Site], Packable | None]
_rules = RuleTable[Rule]()
_rule = _rules.rule


def packable(
    node: ir.Node, known: Mapping[ir.Value, Layout], facts: Facts, sizes: Sizes
) -> Packable | None:
    """None unless the node treats each position by itself."""
    tensors = [x for x in (*node.inputs, *node.outputs[:1]) if x is not None]
    rule = _call if node.overload else _rules.get(kind(node))
    if rule is None or not any(x in known for x in node.inputs):
        return None
    if any(facts.shape(x) is None for x in tensors):
        return None
    found = rule(Site(node, known, facts, sizes))
    if found is None or not all(layout for _, layout in found.reads):
        return None
    found.layouts = [*found.layouts, *[None] * len(node.outputs)][: len(node.outputs)]
    for output, layout in zip(node.outputs, found.layouts, strict=True):
        expected = layouts.shape_of(layout, sizes) if layout else []
        if output.name and facts.shape(output) != expected:
            return None
    return _as_runs(found, facts) or found


def _as_runs(found: Packable, facts: Facts) -> Cut | None:
    """A cut of the first axis of features needs no other, and then fuses with a product."""
    node, name = found.node, kind(found.node)
    if name not in ("Split", "Slice", "Gather") or found.reads[0][0] is not node.inputs[0]:
        return None
    layout, (first, last, axes, steps) = (
        found.reads[0][1],
        map(facts.constant, operands(node, 5)[1:]),
    )
    along = (
        [attribute(node, "axis", 0)] if name != "Slice" else [] if axes is None else axes.tolist()
    )
    if len(along) != 1 or math.prod(features(layout[: along[0]])) > 1:
        return None
    whole, count = range(math.prod(features(layout))), layout[along[0]].size
    if name == "Split":
        ends = accumulate((math.prod(features(own or ())) for own in found.layouts), initial=0)
        runs = [range(*pair) for pair in pairwise(ends)]
    elif first is None or first.size != 1 or (steps is not None and steps != 1):
        return None
    else:
        start, stride = int(first.item()), len(whole) // count
        own = range(count)[start : int(last.item()) if last is not None else start % count + 1]
        runs = [whole[own.start * stride : own.stop * stride]] * (-count <= start < count)
    return Cut(node, found.reads, found.layouts, runs) if runs and len(whole) > count else None


@_rule(*ELEMENTWISE)
def _elementwise(site: Site) -> Packable | None:
    own = max((site.known[x] for x in site.inputs if x in site.known), key=len)
    result = site.resized((Axis(),) * (len(site.shape) - len(own)) + own)
    reads = {}
    for index, x in enumerate(site.inputs):
        if x is not None:
            if (read := layouts.broadcast(site.facts.dims(x), result, site.sizes)) is None:
                return None
            trailing = result[len(result) - len(site.facts.dims(x)) :]
            # The others broadcast as they are, and Clip takes no bound with more axes.
            if any(axis.symbols for axis in trailing) and site.facts.dims(x) != [1]:
                reads[index] = read
    return site.same_node(reads, [result])


def _call(site: Site) -> Packable | None:
    """A body is made for its inputs' ranks, so packing must not change those."""
    found = _elementwise(site)
    if found is None or not works_on_last_axis(site.node, len(site.shape)):
        return None
    is_alike = all(len(read) == 2 + len(features(read)) for _, read in found.reads)
    return found if is_alike and packed_axis(site.layout, -1) is not None else None


@_rule("Dropout")
def _dropout(site: Site) -> Packable | None:
    """It stays, for a Trainer."""
    return site.same_node({0: site.layout}, [site.layout]) if is_idle(site.node) else None


@_rule(*RESHAPES, "Expand")
def _reshape(site: Site) -> Packable | None:
    result = site.layout and layouts.reshaped(site.layout, site.shape, site.sizes)
    if not result:
        return _repeat(site) if kind(site.node) == "Expand" else None
    return View(site.node, [(site.inputs[0], site.layout)], [result])


@_rule("Tile")
def _repeat(site: Site) -> Packable | None:
    result = site.resized(site.layout)
    if len(site.layout) != len(site.shape) or not all(axis.size for axis in result):
        return None
    pairs = zip(features(result), features(site.layout), strict=True)
    counts = [1, 1, *(after // before for after, before in pairs)]
    return site.same_node({0: site.layout}, [result], (1, counts))


@_rule("Transpose")
def _transpose(site: Site) -> Packable | None:
    if not (layout := site.layout):
        return None
    order = attribute(site.node, "perm", range(len(layout))[::-1])
    kept = [axis for axis in order if is_kept(layout[axis])]
    moved = [axis for axis in kept if layout[axis].size > 1]
    perm = None if moved == sorted(moved) else [0, 1, *(2 + sorted(kept).index(a) for a in kept)]
    return View(site.node, [(site.inputs[0], layout)], [tuple(layout[i] for i in order)], perm)


@_rule(
    "MatMul",
    "MatMulInteger",
    "QLinearMatMul",
    *microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat", *_IN_BLOCKS),
)
def _product(site: Site) -> Packable | None:
    others = site.inputs[1:]
    weight = others.pop(2 if kind(site.node) == "QLinearMatMul" else 0)
    is_matrix = len(site.facts.dims(weight)) == 2 or site.node.op_type in _IN_BLOCKS
    if packed_axis(site.layout, -1) is None or not is_matrix or not site.facts.is_weight(weight):
        return None
    columns = [[], [1], site.shape[-1:]]  # of a scale, zero point or bias
    if any(x and site.facts.dims(x) not in columns and not site.weights(1) for x in others):
        return None
    return site.same_node({0: site.layout}, [site.resized(site.layout)])


@_rule("Gemm", *microsoft("QGemm"))
def _gemm(site: Site) -> Packable | None:
    if packed_axis(site.layout, 1) is None or attribute(site.node, "transA") or not site.weights(1):
        return None
    c = operands(site.node, 7)[2 if kind(site.node) == "Gemm" else 6]
    if c and any(fixed(n) != 1 for n in site.facts.dims(c)[:-1]):
        return None
    return site.same_node({0: site.layout}, [site.resized(site.layout)])


@_rule("Conv")
def _pointwise(site: Site) -> Packable | None:
    layout, windows = site.layout, set(filter_windows(site.node, site.facts))
    if windows != {Window()} or attribute(site.node, "group", 1) != 1:
        return None
    if packed_axis(layout, 1) is None or math.prod(features(layout)) != layout[1].size:
        return None
    return Pointwise(site.node, [(site.inputs[0], layout)], [site.resized(layout)])


@_rule("BatchNormalization")
def _batch_normalization(site: Site) -> Packable | None:
    is_stored = not attribute(site.node, "training_mode") and site.weights(1)
    is_float = all(site.facts.dtype(x) == FLOAT for x in site.inputs)
    if not is_stored or not is_float or packed_axis(site.layout, 1) != 2:
        return None
    return Scaling(site.node, [(site.inputs[0], site.layout)], [site.layout])


@_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _normalization(site: Site) -> Packable | None:
    tail = site.layout[attribute(site.node, "axis", -1) :]
    if any(axis.symbols for axis in tail) or not site.weights(1):
        return None
    if any(x and len(site.facts.dims(x)) > len(tail) for x in site.inputs[1:]):
        return None
    return site.same_node({0: site.layout}, [site.layout], axis=-len(tail))


@_rule(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def _skip_normalization(site: Site) -> Packable | None:
    layout = site.layout
    if len(features(layout)) != 1 or packed_axis(layout, -1) is None or not site.weights(2):
        return None
    if site.facts.dims(site.inputs[1]) != site.shape:
        return None
    return site.same_node({0: layout, 1: layout}, [layout, None, None, layout])


@_rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "Split", "TopK", "Concat")
def _along_features(site: Site) -> Packable | None:
    default = 0 if kind(site.node) == "Split" else -1
    layout = next(site.known[x] for x in site.inputs if x in site.known)
    axis = packed_axis(layout, attribute(site.node, "axis", default))
    data = site.inputs if kind(site.node) == "Concat" else site.inputs[:1]
    if data[1:] and len(full := [x for x in data if 0 not in site.facts.dims(x)]) == 1:
        return (
            View(site.node, [(full[0], site.known[full[0]])], [site.known[full[0]]])
            if full[0] in site.known
            else None
        )
    if axis is None or any(site.facts.constant(x) is None for x in site.inputs[len(data) :] if x):
        return None
    reads = {
        i: tuple(
            a if a.symbols else Axis("", fixed(n) or 0)
            for a, n in zip(layout, site.facts.dims(x), strict=False)
        )
        for i, x in enumerate(data)
    }
    if not all(a.size for read in reads.values() for a in read):
        return None
    results = [site.resized(layout, i) for i in range(len(site.node.outputs))]
    return site.same_node(reads, results, axis=axis)


@_rule("ArgMax", "ArgMin", *REDUCTIONS)
def _reduction(site: Site) -> Packable | None:
    is_arg = kind(site.node).startswith("Arg")
    given: Any = [attribute(site.node, "axis", 0)]
    if not is_arg and (given := site.facts.constant(operands(site.node, 2)[1])) is None:
        return None
    axes: list[Any] = [packed_axis(site.layout, int(axis)) for axis in given]
    if not axes or None in axes:
        return None
    gone = set() if attribute(site.node, "keepdims", 1) else {a % len(site.layout) for a in given}
    result = site.resized(tuple(a for i, a in enumerate(site.layout) if i not in gone))
    if is_arg:
        return site.same_node({0: site.layout}, [result], axis=axes[0])
    return site.same_node({0: site.layout}, [result], (1, axes))


@_rule("Slice")
def _slice(site: Site) -> Packable | None:
    starts, given = (site.facts.constant(operands(site.node, 4)[i]) for i in (1, 3))
    if starts is None or any(site.facts.constant(x) is None for x in site.inputs[1:] if x):
        return None
    along = range(len(starts)) if given is None else given.tolist()
    axes: list[Any] = [packed_axis(site.layout, axis) for axis in along]
    if None in axes or starts.dtype != "int64":
        return None
    return site.same_node({0: site.layout}, [site.resized(site.layout)], (3, axes))


@_rule("Gather")
def _gather(site: Site) -> Packable | None:
    (table, indices), axis = site.inputs, attribute(site.node, "axis", 0)
    if indices in site.known and axis == 0 and site.facts.is_weight(table):
        read = site.known[indices]
        row = tuple(Axis("", int(size)) for size in site.facts.dims(table)[1:])
        return site.same_node({1: read}, [read + row])
    packed = packed_axis(site.layout, axis)
    if packed is None or not site.facts.is_weight(indices):
        return None
    axis %= len(site.layout)
    picked = tuple(Axis("", int(size)) for size in site.facts.dims(indices))
    result = site.layout[:axis] + picked + site.layout[axis + 1 :]
    return site.same_node({0: site.layout}, [result], axis=packed)


@_rule("GatherElements")
def _gather_elements(site: Site) -> Packable | None:
    axis, result = (
        packed_axis(site.layout, attribute(site.node, "axis", 0)),
        site.resized(site.layout),
    )
    if axis is None or not all(own.size for own in result):
        return None
    return site.same_node({0: site.layout, 1: result}, [result], axis=axis)


@_rule("RotaryEmbedding", *microsoft("RotaryEmbedding"))
def _rotary(site: Site) -> Packable | None:
    node, layout, dims = site.node, site.layout, site.facts.dims
    x, *others = operands(node, 4)
    positions, tables = (others[0], others[1:]) if node.domain else (others[2], others[:2])
    is_usual = attribute(node, "scale", 1) == 1 and not attribute(node, "is_packed_batching")
    if not is_usual or site.facts.dtype(x) != FLOAT or layout[:1] + layout[-2:-1] != (BATCH, STEPS):
        return None
    half, width = fixed(dims(tables[0])[-1]), layout[-1].size
    heads = layout[1].size if len(layout) == 4 else attribute(node, "num_heads")
    heads = heads or (half and width // (2 * half))
    if not half or not heads or attribute(node, "rotary_embedding_dim", 0) not in (0, 2 * half):
        return None
    given = [positions] if positions else tables
    whole = (BATCH, STEPS, *[Axis("", half)] * (not positions))
    reads = [(y, layouts.broadcast(dims(y), whole, site.sizes)) for y in given]
    if any(read is None or STEPS not in read for _, read in reads):  # One position is an offset.
        return None
    if positions and not all(map(site.facts.is_weight, tables)):
        return None
    return Rotation(node, [(x, layout), *reads], [layout], heads, half, tables if positions else ())  # type: ignore[list-item]


@_rule(*microsoft("GatherBlockQuantized"))
def _gather_from_blocks(site: Site) -> Packable | None:
    table, indices, *others = site.inputs
    if attribute(site.node, "gather_axis") or indices not in site.known:
        return None
    if not all(x is None or site.facts.is_weight(x) for x in (table, *others)):
        return None
    read = site.known[indices]
    return site.same_node(
        {1: read}, [site.resized(read + (Axis(),) * len(site.shape[len(read) :]))]
    )


@_rule("QuantizeLinear", "DequantizeLinear", *microsoft("QuantizeLinear", "DequantizeLinear"))
@_rule("DynamicQuantizeLinear")
def _quantization(site: Site) -> Packable | None:
    """A dynamic scale is then taken from the real steps alone, which is no less accurate."""
    if all(fixed(size) == 1 for x in site.inputs[1:] if x for size in site.facts.dims(x)):
        return site.same_node({0: site.layout}, [site.layout])
    axis = packed_axis(site.layout, attribute(site.node, "axis", 1))
    if axis is None or attribute(site.node, "block_size") or not site.weights(1):
        return None
    return site.same_node({0: site.layout}, [site.layout], axis=axis)
