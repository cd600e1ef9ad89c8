"""How each operator runs on stacks, so that each row gets what it would get alone.

An operator without a rule, or one that works along the batch's own axis, keeps the batch fixed.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.analysis.algebra import fixed, product
from onnxseq.errors import Left
from onnxseq.graph.building import INT64, TO_THE_END, constant, full, size, vector
from onnxseq.model.editor import copy_of, name_after
from onnxseq.model.nodes import ELEMENTWISE, REDUCTIONS, attribute, kind, microsoft, operands
from onnxseq.model.rule_table import RuleTable
from onnxseq.ops.rnn.standard import CELLS
from onnxseq.packing.batch.stack import Stacks

_MIXES = "works across the rows"
_POOLS = ("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
_BY_CHANNEL = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN")
# The operators that have a batch as their first axis, and the inputs that have it too.
_BATCH_FIRST: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "STFT", *_POOLS, *_BY_CHANNEL), (0,)),
    "Attention": (0, 1, 2, 4, 5, 6),
    "RotaryEmbedding": (0, 1, 2),
    "com.microsoft::Attention": (0, 3, 5),
    "com.microsoft::MultiHeadAttention": (0, 1, 2, 4, 5, 6, 7),
    "com.microsoft::EmbedLayerNormalization": (0, 1, 7, 8),
    "com.microsoft::FusedConv": (0, 3),
    "com.microsoft::RotaryEmbedding": (0, 1),
    "com.microsoft::SkipLayerNormalization": (0, 1),
    "com.microsoft::SkipSimplifiedLayerNormalization": (0, 1),
}


class Site:
    """A node that reads a value of the row."""

    def __init__(self, node: ir.Node, stacks: Stacks) -> None:
        self.node, self.stacks, self.op, self.facts = node, stacks, stacks.op, stacks.facts
        self.inputs: list[Any] = list(node.inputs)
        self.x, self.y = self.inputs[0], node.outputs[0]
        self.results = [y for y in node.outputs if y.name and self.facts.shape(y) is not None]
        #: The batch's axis in the first input.
        self.axis = stacks.axes.get(self.x)

    def expect_shared(self, *but: int) -> None:
        """The other inputs are settings, sizes or weights."""
        if any(x in self.stacks for place, x in enumerate(self.inputs) if place not in but):
            raise Left("has a size or a weight that depends on the row")

    def expect_apart(self, axes: Iterable[int], *values: ir.Value) -> None:
        if {self.stacks.axes.get(x) for x in values or [self.x]}.intersection(axes):
            raise Left(_MIXES)

    def axes(self, given: Any, of: ir.Value | None = None) -> list[int]:
        """From an input or an attribute, counted from the front."""
        if isinstance(given, ir.Value) and (given := self.facts.constant(given)) is None:
            raise Left("has axes that vary")
        return [
            int(axis) % self.stacks.rank(of or self.x) for axis in getattr(given, "flat", given)
        ]

    def shift_for(self, axes: Iterable[int], *values: ir.Value) -> int:
        return int(0 in axes) or self.stacks.shift(*(values or [self.x]), *self.results)

    def numbers(self, axes: Iterable[int], shift: int) -> ir.Value:
        return constant(self.op, [axis + shift for axis in axes], INT64)

    def copy(self, inputs: Mapping[int, Any], **changes: Any) -> list[ir.Value]:
        count = max(len(self.inputs), max(inputs) + 1)
        given = [inputs.get(place, x) for place, x in enumerate(operands(self.node, count))]
        results = copy_of(self.op, self.node, given)
        for entry in ir.convenience.convert_attributes(changes):
            results[0].producer().attributes[entry.name] = entry  # type: ignore[union-attr]
        return results

    def put(self, stacks: Sequence[ir.Value], shift: int, axis: int | None) -> None:
        for y, stack in zip(self.node.outputs, stacks, strict=False):
            if y in self.results:
                self.stacks.put(y, stack, shift, axis)

    def axis_from_the_end(self, values: Iterable[ir.Value]) -> int | None:
        """The batch's axis in a result that the values broadcast to."""
        stacks = self.stacks
        known = ((x, stacks.axes.get(x)) for x in values)
        ends = (axis - stacks.rank(x) for x, axis in known if axis is not None)
        return next((end + stacks.rank(self.y) for end in ends), None)


Rule = Callable[[Site], None]
_rules = RuleTable[Rule]()
_rule = _rules.rule


def stack_results(node: ir.Node, stacks: Stacks) -> None:
    if kind(node) not in _rules or any(x and stacks.facts.shape(x) is None for x in node.inputs):
        raise Left("is not known to treat each row by itself")
    _rules[kind(node)](Site(node, stacks))


@_rule("Shape", "Size")
def _measure(site: Site) -> None:
    op, node, known = site.op, site.node, site.facts.constant(site.y)
    if known is not None:
        result = constant(op, known)
    elif kind(node) == "Size":
        result = op.ReduceProd(site.stacks.shape(site.x), keepdims=0)
    else:
        ends = [attribute(node, "start", 0)], [attribute(node, "end", TO_THE_END)]
        result = op.Slice(site.stacks.shape(site.x), *ends)
    site.facts.replace(op, site.y, result)


@_rule(*ELEMENTWISE, "Identity", "Expand", "Dropout")
def _elementwise(site: Site) -> None:
    stacks, shift = site.stacks, site.stacks.shift(site.y)
    if kind(site.node) not in ELEMENTWISE:
        site.expect_shared(0)
    rank, given = stacks.rank(site.y) + shift, [x for x in site.inputs if x is not None]
    inputs = {i: x and stacks.broadcast(x, rank) for i, x in enumerate(site.inputs)}
    site.put(site.copy(inputs), shift, site.axis_from_the_end(given))


@_rule("CastLike")
def _cast_like(site: Site) -> None:
    stacks, dtype = site.stacks, site.facts.dtype(site.y)
    if site.x not in stacks:
        site.facts.replace(site.op, site.y, site.op.Cast(site.x, to=dtype))
        return
    shift = stacks.shift(site.x)
    site.put([site.op.Cast(stacks.get(site.x, shift), to=dtype)], shift, site.axis)


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantization(site: Site) -> None:
    site.expect_shared(0)
    if attribute(site.node, "block_size"):
        raise Left("has a scale for each block of the row")
    is_single = all(n == 1 for n in site.facts.dims(site.inputs[1]))
    axes = [] if is_single else site.axes([attribute(site.node, "axis", 1)])
    shift = site.shift_for(axes)
    changes = {"axis": axes[0] + shift} if axes else {}
    site.put(site.copy({0: site.stacks.get(site.x, shift)}, **changes), shift, site.axis)


@_rule("Reshape", "Flatten")
def _reshape(site: Site) -> None:
    op, stacks, shift = site.op, site.stacks, site.shift_for([])
    site.expect_shared(0)
    x = stacks.get(site.x, shift)
    if kind(site.node) == "Flatten":
        shape, cut = stacks.shape(site.x), [attribute(site.node, "axis", 1)]
        halves = op.Slice(shape, [0], cut), op.Slice(shape, cut, [TO_THE_END])
        target, allows_zero = vector(op, *map(op.ReduceProd, halves)), 1
    else:
        target, allows_zero = site.inputs[1], attribute(site.node, "allowzero", 0)
    rest = target if shift else op.Slice(target, [1], [TO_THE_END])
    y = op.Reshape(x, vector(op, size(op, x) if allows_zero else 0, rest), allowzero=allows_zero)
    site.put([y], shift, _axis_after_reshape(site))


def _axis_after_reshape(site: Site) -> int | None:
    ones, dims = site.stacks.ones(site.y), site.facts.dims(site.y)
    before = product(*site.facts.dims(site.x)[: site.axis or 0])
    in_place = [axis for axis in ones if product(*dims[:axis]) == before]
    return site.axis if site.axis in in_place else next(iter(in_place or ones), None)


@_rule("Squeeze", "Unsqueeze")
def _squeeze(site: Site) -> None:
    stacks, given = site.stacks, operands(site.node, 2)[1]
    longer = max(site.x, site.y, key=stacks.rank)
    axes = stacks.ones(site.x) if given is None else site.axes(given, longer)
    shift, kept = site.shift_for(axes), [a for a in range(stacks.rank(longer)) if a not in axes]
    if longer is site.x:
        axis = kept.index(site.axis) if site.axis in kept else None
    else:
        axis = min(axes) if site.axis is None else kept[site.axis]
    x = stacks.get(site.x, shift)
    site.put(site.copy({0: x, 1: site.numbers(axes, shift)}) if axes else [x], shift, axis)


@_rule("Transpose")
def _transpose(site: Site) -> None:
    order = list(attribute(site.node, "perm", range(site.stacks.rank(site.x))[::-1]))
    shift = int(order[:1] != [0]) or site.shift_for([])
    perm = [*[0] * shift, *(axis + shift for axis in order)]
    axis = None if site.axis is None else order.index(site.axis)
    site.put(site.copy({0: site.stacks.get(site.x, shift)}, perm=perm), shift, axis)


@_rule("Tile")
def _tile(site: Site) -> None:
    site.expect_shared(0)
    repeats = vector(site.op, 1, site.inputs[1])
    site.put(site.copy({0: site.stacks.get(site.x, 1), 1: repeats}), 1, site.axis)


@_rule("Slice", "Pad")
def _cut_or_pad(site: Site) -> None:
    site.expect_shared(0)
    given, count = operands(site.node, 4)[3], fixed(site.facts.dims(site.inputs[1])[0])
    if given is None and count is None:
        raise Left("has axes that vary")
    axes = site.axes(given or range((count or 0) // (1 + (kind(site.node) == "Pad"))))
    shift = site.shift_for(axes)
    numbers = site.numbers(axes, shift)
    if kind(site.node) == "Slice" and site.facts.dtype(site.inputs[1]) != INT64:
        numbers = site.op.CastLike(numbers, site.inputs[1])
    site.put(site.copy({0: site.stacks.get(site.x, shift), 3: numbers}), shift, site.axis)


@_rule("Concat", "GatherElements", "ScatterElements")
def _several_along_an_axis(site: Site) -> None:
    stacks, axes = site.stacks, site.axes([attribute(site.node, "axis", 0)])
    site.expect_apart(axes, *site.inputs)
    shift = site.shift_for(axes, *site.inputs)
    inputs = {place: stacks.get(x, shift) for place, x in enumerate(site.inputs)}
    site.put(site.copy(inputs, axis=axes[0] + shift), shift, site.axis_from_the_end(site.inputs))


@_rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "Split", "TopK", "ArgMax", "ArgMin")
@_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _along_an_axis(site: Site) -> None:
    name, stacks = kind(site.node), site.stacks
    site.expect_shared(0)
    axes = site.axes(
        [attribute(site.node, "axis", 0 if name in ("Split", "ArgMax", "ArgMin") else -1)]
    )
    if (
        name == "TopK"
        and axes[0] in stacks.ones(site.x)
        and site.facts.constant(site.inputs[1]) == 1
    ):
        return _sort_of_one(site)
    is_onwards = "Normalization" in name and name != "LpNormalization"
    site.expect_apart(range(axes[0], stacks.rank(site.x)) if is_onwards else axes)
    shift = site.shift_for(axes)
    results = site.copy({0: stacks.get(site.x, shift)}, axis=axes[0] + shift)
    return site.put(results, shift, _axis_after_reduction(site, axes))


def _sort_of_one(site: Site) -> None:
    """PyTorch sorts even one sequence by its length."""
    op, stacks, shift = site.op, site.stacks, site.stacks.shift(site.x)
    stacks.put(site.y, stacks.get(site.x, shift), shift, site.axis)
    site.facts.replace(op, site.node.outputs[1], full(op, stacks.shape(site.x), 0, INT64))


@_rule(*REDUCTIONS, "CumSum")
def _reduction(site: Site) -> None:
    stacks, given = site.stacks, operands(site.node, 2)[1]
    axes = [] if given is None else site.axes(given)
    if not stacks.rank(site.x) or (not axes and attribute(site.node, "noop_with_empty_axes")):
        raise Left("reduces no axis")
    site.expect_apart(axes := axes or list(range(stacks.rank(site.x))))
    x = stacks.get(site.x, shift := site.shift_for(axes))
    numbers = site.numbers(axes, shift)
    numbers = constant(site.op, axes[0] + shift, INT64) if kind(site.node) == "CumSum" else numbers
    site.put(site.copy({0: x, 1: numbers}), shift, _axis_after_reduction(site, axes))


def _axis_after_reduction(site: Site, axes: Sequence[int]) -> int | None:
    if site.axis is None or site.stacks.rank(site.y) == site.stacks.rank(site.x):
        return site.axis
    return site.axis - sum(axis < site.axis for axis in axes)


@_rule("Trilu")
def _triangle(site: Site) -> None:
    site.expect_shared(0)
    site.expect_apart(axes := site.axes([-2, -1]))
    shift = site.shift_for(axes)
    site.put(site.copy({0: site.stacks.get(site.x, shift)}), shift, site.axis)


@_rule("Gather")
def _gather(site: Site) -> None:
    stacks, (x, indices) = site.stacks, site.inputs
    (axis,), count = site.axes([attribute(site.node, "axis", 0)]), stacks.rank(indices)
    if axis == site.axis:
        if site.facts.dims(indices) != [1] or indices in stacks:
            raise Left(_MIXES)
        shift = stacks.shift(x)  # It puts the one row in another order.
        return site.put([stacks.get(x, shift)], shift, axis)
    own = stacks.axes.get(indices)
    after = None if own is None else axis + own
    if site.axis is not None:
        after = site.axis + (count - 1) * (site.axis > axis)
    if indices not in stacks:
        shift = site.shift_for([axis])
        return site.put(site.copy({0: stacks.get(x, shift)}, axis=axis + shift), shift, after)
    if x not in stacks and not axis:
        shift = stacks.shift(indices)
        return site.put(site.copy({1: stacks.get(indices, shift)}), shift, after)
    return site.put([_gathered_by_row(site, axis)], 1, after)


def _gathered_by_row(site: Site, axis: int) -> ir.Value:
    op, stacks, (x, indices) = site.op, site.stacks, site.inputs
    axes, count = range(stacks.rank(site.y) + 1), stacks.rank(indices)
    if x not in stacks:
        [y] = site.copy({1: stacks.get(indices, 1)})
        return op.Transpose(y, perm=[axis, *axes[:axis], *axes[axis + 1 :]])
    others = (own for own in range(1, stacks.rank(x) + 1) if own != axis + 1)
    table = op.Transpose(stacks.get(x, 1), perm=[0, axis + 1, *others])
    places = op.Unsqueeze(op.Cast(stacks.get(indices, 1), to=INT64), [-1])
    picked, rest = axes[1 : count + 1], axes[count + 1 :]
    y = op.GatherND(table, places, batch_dims=1)
    return op.Transpose(y, perm=[0, *rest[:axis], *picked, *rest[axis:]])


@_rule("GatherND")
def _gather_nd(site: Site) -> None:
    stacks = site.stacks
    inputs = {place: stacks.get(x, 1) for place, x in enumerate(site.inputs)}
    results = site.copy(inputs, batch_dims=attribute(site.node, "batch_dims", 0) + 1)
    site.put(results, 1, next(iter(stacks.ones(site.y)), None))


@_rule(*microsoft("GatherBlockQuantized"))
def _gather_from_blocks(site: Site) -> None:
    site.expect_shared(1)
    if attribute(site.node, "gather_axis"):
        raise Left("looks up another axis than the first")
    stacks, shift = site.stacks, site.stacks.shift(ids := site.inputs[1])
    site.put(site.copy({1: stacks.get(ids, shift)}), shift, stacks.axes[ids])


@_rule("MatMul", "QLinearMatMul", *microsoft("MatMulNBits", "MatMulBnb4"))
def _product(site: Site) -> None:
    stacks, name = site.stacks, kind(site.node)
    a, b = site.x, site.inputs[place := 3 if name == "QLinearMatMul" else 1]
    site.expect_shared(0, *[place] * (not site.node.domain))
    site.expect_apart(site.axes([-1]))
    if b not in stacks and (site.node.domain or stacks.rank(b) <= 2):
        shift = site.shift_for(site.axes([-1]))
        return site.put(site.copy({0: stacks.get(a, shift)}), shift, site.axis)
    if min(stacks.rank(a), stacks.rank(b)) < 2:
        raise Left("multiplies a vector by something of the row")
    site.expect_apart(site.axes([-2, -1] if site.axis == stacks.rank(a) - 2 else [-2], b), b)
    shift = int(stacks.rank(site.y) < 3) or stacks.shift(site.y)
    rank = stacks.rank(site.y) + shift
    inputs = {0: stacks.broadcast(a, rank), place: stacks.broadcast(b, rank)}
    return site.put(site.copy(inputs), shift, site.axis_from_the_end([a, b]))


@_rule("Gemm")
def _gemm(site: Site) -> None:
    op, node, (a, b, c) = site.op, site.node, operands(site.node, 3)
    site.expect_shared(0)
    site.expect_apart([int(not attribute(node, "transA"))])
    if not attribute(node, "transA") and not site.shift_for([]):
        return site.put(site.copy({0: site.stacks.get(a, 0)}), 0, site.axis)

    def scaled(x: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1)
        return x if factor == 1 else op.Mul(x, constant(op, factor, site.facts.dtype(a)))

    rows = site.stacks.get(a, 1)
    rows = op.Transpose(rows, perm=[0, 2, 1]) if attribute(node, "transA") else rows
    name_after(y := op.MatMul(rows, op.Transpose(b) if attribute(node, "transB") else b), node)
    y = scaled(y, "alpha")
    return site.put([y if c is None else op.Add(y, scaled(c, "beta"))], 1, None)


@_rule("Einsum")
def _einsum(site: Site) -> None:
    stacks, equation = site.stacks, attribute(site.node, "equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    if not arrow:
        raise Left("does not name the axes of its result")
    terms = list(zip(site.inputs, given.split(","), strict=True))
    letters = {
        term[axis]
        for x, term in terms
        if (axis := stacks.axes.get(x)) is not None and "." not in term
    }
    if len(letters) > 1 or not letters <= set(result):
        raise Left(_MIXES)
    row = next(letter for letter in string.ascii_lowercase if letter not in equation)
    equation = ",".join(row * (x in stacks) + term for x, term in terms) + f"->{row}{result}"
    inputs = {place: stacks.get(x, 1) for place, x in enumerate(site.inputs) if x in stacks}
    axis = result.index(letters.pop()) if letters and "." not in result else None
    site.put(site.copy(inputs, equation=equation), 1, axis)


@_rule(*_BATCH_FIRST)
def _batch_first(site: Site) -> None:
    stacks, name, mask = site.stacks, kind(site.node), operands(site.node, 4)[3]
    places = (0, 3) if name == "RotaryEmbedding" and mask else _BATCH_FIRST[name]
    site.expect_shared(*places, *[3] * (name == "Attention"))
    gives_indices = name == "MaxPool" and len(site.results) > 1  # They count through the batch.
    if gives_indices or attribute(site.node, "training_mode") or site.shift_for([]):
        raise Left("is not known to treat each row by itself")
    inputs = {i: stacks.get_at(x, 0) for i, x in enumerate(site.inputs) if x and i in places}
    if name == "Attention" and mask:
        inputs[3] = stacks.broadcast(mask, 4)
    site.put(site.copy(inputs), 0, 0)


@_rule(*CELLS)
def _recurrence(site: Site) -> None:
    axes = {0: 1, 4: 0, 5: 1, 6: 1}
    site.expect_shared(*axes)
    site.expect_apart([0, 2])
    given = [(i, x) for i, x in enumerate(site.inputs) if x and i in axes]
    results = site.copy({i: site.stacks.get_at(x, axes[i]) for i, x in given})
    for y, stack, axis in zip(site.node.outputs, results, (2, 1, 1), strict=False):
        if y in site.results:
            site.stacks.put_at(y, stack, axis)
