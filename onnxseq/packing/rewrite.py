"""Rebuilds the nodes of a region on packed tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxseq.analysis.algebra import Size
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout, features
from onnxseq.analysis.padding import within
from onnxseq.graph.building import FLOAT, INT64, Op, constant, size
from onnxseq.graph.emit import emit
from onnxseq.model.editor import copy_of, hand_out
from onnxseq.model.nodes import is_used, kind, operands
from onnxseq.ops.attention import Attention
from onnxseq.ops.rnn import standard
from onnxseq.packing.frame import shape_from
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.packable import Copy, Packable, View
from onnxseq.packing.match.quantised_scores import QuantisedScores
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.region import Region
from onnxseq.packing.positions import Positions


class Rewriter:
    def __init__(self, op: Op, region: Region, symbol: str) -> None:
        self.op, self.region, self.facts = op, region, region.facts
        self.packed: dict[ir.Value, ir.Value] = {}
        #: The outputs that have steps and now hold zeros at the padding, with their layouts.
        self.zeroed: dict[str, Layout] = {}
        padding = region.padding
        self.sizes = {name: self._measure(size) for name, size in padding.sizes.items()}
        self.positions = Positions(op, region, self.sizes)
        if padding.lengths is not None:
            self.lengths = op.Cast(self.facts.view(op, padding.lengths), to=INT64)
            self.frame = self.positions.for_recurrences(self.lengths, symbol)
        else:
            members = region.members.values()
            masks = dict.fromkeys(m.terms for m in members if isinstance(m, FoundAttention))
            self.frame = self.positions.for_attention(list(masks), symbol)

    def run(self) -> None:
        for node, member in self.region.members.items():
            results = self._build(member, [self._read(*read) for read in member.reads])
            for old, new, layout in zip(node.outputs, results, member.layouts, strict=False):
                if old.name and layout is None:
                    self.facts.replace(self.op, old, new)
                elif old.name and layout is not None:
                    if isinstance(member, Copy) and not node.op_type.endswith("Gemm"):
                        self.frame.declare(new, layout, self.facts.dtype(old))
                    new.dtype = self.facts.dtype(old)  # type: ignore[assignment]
                    self.packed[old] = self.frame.reshape(new, features(layout))
        for node, parts in list(self.region.shapes_to_restate()):
            if None not in parts:
                shape = shape_from(self.op, self.sizes, parts)  # type: ignore[arg-type]
                self.facts.replace(self.op, node.outputs[0], shape)
                self.region.replaced.add(node)
        for old, packed in self.packed.items():
            self._unpack(old, packed)
        for node in self.region.pinned:
            _allow_empty(node, self.facts)

    def _build(self, member: Packable, packed: Sequence[ir.Value]) -> Sequence[ir.Value]:
        op, node = self.op, member.node
        if isinstance(member, QuantisedScores):
            return [self.frame.enter(member.on_padded(op, self.facts), member.reads[2][1])]
        if isinstance(member, FoundAttention):
            return [self._attention(member, packed)]
        if isinstance(member, FoundRecurrence):
            return self._recurrence(member, packed[0])
        if isinstance(member, View):
            return [op.Transpose(packed[0], perm=member.perm) if member.perm else packed[0]]
        assert isinstance(member, Copy)
        inputs = list(node.inputs)
        for place, value, (_, layout) in zip(member.places, packed, member.reads, strict=True):
            is_matrix = node.op_type.endswith("Gemm")
            inputs[place] = op.Reshape(value, [-1, layout[1].size]) if is_matrix else value
        if member.axes is not None:
            inputs += [None] * (member.axes[0] + 1 - len(inputs))
            inputs[member.axes[0]] = constant(op, member.axes[1], INT64)
        return copy_of(op, node, inputs, member.attributes)

    def _attention(self, found: FoundAttention, packed: Sequence[ir.Value]) -> ir.Value:
        op, frame = self.op, self.frame
        q, k, v = _projected(op, found.node, packed) if found.node.domain else packed
        ratio = found.scale * found.head_size**0.5
        if found.factors or not math.isclose(ratio, 1, rel_tol=1e-6):
            scale = constant(op, ratio, FLOAT)
            for factor, power in found.factors:
                number = op.Squeeze(self.facts.view(op, factor))
                scale = op.Mul(scale, number) if power > 0 else op.Div(scale, number)
            q = op.Mul(q, scale)
        qkv = [frame.reshape(x, [found.heads * found.head_size], ()) for x in (q, k, v)]
        for x in qkv:
            x.dtype = FLOAT
        bias = self.positions.bias(found.terms)
        return emit(op, Attention(found.heads), *qkv, frame.lengths, bias, frame.positions)

    def _recurrence(self, found: FoundRecurrence, x: ir.Value) -> list[ir.Value]:
        op, frame, node = self.op, self.frame, found.node
        steps = frame.reshape(x, features(found.reads[0][1]), ())
        operator, rest = _operator_for(node), _weights_and_states(op, node, self.facts)
        if frame.lengths is self.lengths:
            return standard.on_steps(op, operator, steps, self.lengths, *rest)
        # More positions are computed than the recurrence has. It gives zeros at the others.
        part = frame.part(within(op, self.lengths, self.sizes["T"]))
        y, *finals = standard.on_steps(op, operator, part.take(steps), self.lengths, *rest)
        return [part.put_back(y), *finals]

    def _measure(self, wanted: Size) -> ir.Value:
        """The batch or the steps, from the first tensor that has them."""
        graph, region = self.region.graph, self.region
        values = [*graph.inputs, *(y for n in graph if n not in region.replaced for y in n.outputs)]
        value = next(value for value in values if wanted in (self.facts.shape(value) or ()))
        return size(self.op, value, self.facts.dims(value).index(wanted))

    def _read(self, value: ir.Value, layout: Layout) -> ir.Value:
        if value in self.packed and self.region.reads_as_is(value, layout):
            return self.frame.reshape(self.packed[value], features(layout))
        return self.frame.enter(self.facts.view(self.op, value), layout)

    def _unpack(self, old: ir.Value, packed: ir.Value) -> None:
        op, frame, layout = self.op, self.frame, self.region.layouts[old]
        if old.is_graph_output():
            hand_out(op, old, frame.leave(packed, layout, frame.real))
            self.zeroed[str(old.name)] = layout
        padded = None
        for node, index in list(old.uses()):
            if self.region.is_pick(node):
                self.facts.replace(
                    self.op, node.outputs[0], frame.pick(packed, operands(node, 2)[1])
                )
            elif node not in self.region.replaced:
                padded = padded or frame.leave(packed, layout, frame.kept)
                self.facts.inherit(padded, old)
                node.replace_input_with(index, padded)


def run_whole_rows(op: Op, node: ir.Node, facts: Facts) -> None:
    """Puts a recurrence without lengths, whose every step counts, on our operator."""
    x = op.Transpose(facts.view(op, operands(node, 1)[0]), perm=[1, 0, 2])
    rest = _weights_and_states(op, node, facts)
    y, *finals = standard.on_rows(op, _operator_for(node), x, None, *rest)
    for old, new in zip(node.outputs, [op.Transpose(y, perm=[1, 2, 0, 3]), *finals], strict=False):
        facts.replace(op, old, new)


def _allow_empty(node: ir.Node, facts: Facts) -> None:
    """An empty batch is right input, but a Reshape of the mask would take its 0 to mean `same`."""
    if kind(node) == "Reshape" and node.graph is not None:
        target = facts.entries(operands(node, 2)[1])
        if target and all(size.is_positive for size in target):
            node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def _operator_for(node: ir.Node) -> standard.Recurrent:
    """Without a final cell or a given state, the portable body can share rows."""
    return standard.operator_for(node, any(map(is_used, node.outputs[2:])))


def _weights_and_states(op: Op, node: ir.Node, facts: Facts) -> list[ir.Value | None]:
    _, *weights, _, h, c = operands(node, 7)
    states = [None if state is None or facts.is_zero(state) else state for state in (h, c)]
    return [value and facts.view(op, value) for value in (*weights, *states)]


def _projected(op: Op, node: ir.Node, packed: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """q, k and v, which onnxruntime's attention nodes make themselves."""
    inputs = operands(node, 8)
    if node.op_type == "MultiHeadAttention":
        if inputs[3] is None:
            return packed
        biases = op.Split(inputs[3], num_outputs=3, _outputs=3)
        return [op.Add(x, bias) for x, bias in zip(packed, biases, strict=True)]
    if node.op_type == "Attention":
        qkv = op.MatMul(packed[0], inputs[1])
    else:
        counts = op.Cast(op.MatMulInteger(packed[0], inputs[1], *inputs[6:8]), to=FLOAT)
        qkv = op.Mul(counts, op.Mul(inputs[3], inputs[4]))
    qkv = qkv if inputs[2] is None else op.Add(qkv, inputs[2])
    return op.Split(qkv, axis=2, num_outputs=3, _outputs=3)
