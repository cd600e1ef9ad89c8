"""Rebuilds the nodes of a region on packed tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout, features
from onnxseq.analysis.padding import within
from onnxseq.graph.building import FLOAT, INT64, Op, constant, shaped
from onnxseq.graph.checks import guard_tensor
from onnxseq.graph.emit import emit
from onnxseq.model.editor import copy_of, hand_out, name_after
from onnxseq.model.nodes import attribute, is_used, kind, operands
from onnxseq.ops.attention import Rotary
from onnxseq.ops.rnn import standard
from onnxseq.packing.attention import AttentionBuilder, Keys, keys_of
from onnxseq.packing.frame import Rows
from onnxseq.packing.match.attention import FoundAttention, StaysPadded
from onnxseq.packing.match.packable import Copy, Cut, Packable, Pointwise, Rotation, Scaling, View
from onnxseq.packing.match.recurrent import FoundRecurrence, FoundUnpadding
from onnxseq.packing.match.region import Region
from onnxseq.packing.measures import Measures, Origins
from onnxseq.packing.positions import Positions
from onnxseq.packing.sliding import Slider


class Rewriter:
    """`keys` are those that regions have packed for attentions whose queries are another's."""

    def __init__(
        self, op: Op, region: Region, origins: Origins, symbol: str, keys: dict[ir.Node, Keys]
    ) -> None:
        self.op, self.region, self.facts, self.keys = op, region, region.facts, keys
        self.packed: dict[ir.Value, ir.Value] = {}
        self._entered: dict[tuple[ir.Value, Layout, Rows], ir.Value] = {}
        self.measure = Measures(op, origins)
        self.positions = Positions(op, region, self.measure)
        if region.padding.lengths is not None:
            self.lengths = op.Cast(self.facts.view(op, region.padding.lengths), to=INT64)
            self.frame = self.positions.for_recurrences(self.lengths, symbol)
        else:
            self.frame = self.positions.for_attention(symbol)
        self.attentions = AttentionBuilder(self.positions, self.frame)
        self.slider = Slider(region, self.frame, self.measure, self._read)
        #: The outputs that have steps and now hold zeros at the padding, with their layouts.
        self.zeroed = self.attentions.zeroed

    def run(self) -> None:
        for node, member in self.region.members.items():
            rows = self.slider.rows_for(member.layouts[0] or ())
            if (slid := self.slider.build(member)) is not None:
                results: Sequence[ir.Value] = [slid]
            else:
                results = self._build(member, [self._read(*x, rows) for x in member.reads], rows)
            for old, new, layout in zip(node.outputs, results, member.layouts, strict=False):
                if old.name and layout is None:
                    self.facts.replace(self.op, old, new)
                elif old.name and layout is not None:
                    if isinstance(member, Copy) and not node.op_type.endswith("Gemm"):
                        rows.declare(new, layout, self.facts.dtype(old))
                    new.dtype = self.facts.dtype(old)  # type: ignore[assignment]
                    self.packed[old] = rows.reshape(new, features(layout))
        for reader in self.region.padding.readers:
            packed = [self._read(*read, self.frame) for read in reader.crossed]
            self.keys[reader.node] = keys_of(self.op, self.frame, reader, packed)
        for node, sizes in list(self.region.shapes_to_restate()):
            if sizes and all(map(self.measure.origins.has, sizes)):
                self.facts.replace(self.op, node.outputs[0], self.measure.shape(sizes))
                self.region.replaced.add(node)
        for pick in self.region.picks:
            if (x := operands(pick.node, 1)[0]) in self.packed:
                picked = self.frame.pick(self.packed[x], self.positions.chosen[pick.node])
                self.facts.replace(self.op, pick.node.outputs[0], picked)
                self.region.replaced.add(pick.node)
        for old, new in self.packed.items():
            self._unpack(old, new)
        for node in self.region.pinned:
            _allow_empty(node, self.facts)

    def _build(
        self, member: Packable, packed: Sequence[ir.Value], rows: Rows
    ) -> Sequence[ir.Value]:
        op, node = self.op, member.node
        if isinstance(member, StaysPadded):
            return [self._on_padded(member)]
        if isinstance(member, FoundAttention):
            return [self.attentions.build(member, packed, self.keys.pop(node, None))]
        if isinstance(member, Cut):
            flat = rows.reshape(packed[0], [math.prod(features(member.reads[0][1]))])
            parts = [op.Slice(flat, [run.start], [run.stop], [2]) for run in member.runs]
            return [
                shaped(y, [1, rows.symbol, len(run)])
                for y, run in zip(parts, member.runs, strict=True)
            ]
        if isinstance(member, Rotation):
            return [self._rotation(member, *packed)]
        if isinstance(member, FoundUnpadding):
            return [self._unpadded(member, packed[0])]
        if isinstance(member, FoundRecurrence):
            return self._recurrence(member, packed[0])
        if isinstance(member, Pointwise):
            return [self._product(member, packed[0], rows)]
        if isinstance(member, Scaling):
            return [rows.declare(self._scaling(member, packed[0]), member.reads[0][1], FLOAT)]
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

    def _on_padded(self, found: StaysPadded) -> ir.Value:
        """Copies its nodes. As readers that are not packed, they are given padded tensors."""
        op, own, y = self.op, {*found.covers, found.node}, found.node.outputs[0]
        copies: dict[ir.Value | None, ir.Value] = {}
        for node in [node for node in self.region.graph if node in own]:
            results = copy_of(op, node, [copies.get(x, x) for x in node.inputs])
            copies.update(zip(node.outputs, results, strict=True))
            for old in filter(is_used, node.outputs[1:]):
                self.facts.replace(op, old, copies[old])
        for _, present, layout in found.caches:
            self.zeroed |= (
                {str(present.name): layout} if present and present.is_graph_output() else {}
            )
        copies[y].dtype = self.facts.dtype(y)  # type: ignore[assignment]
        return self.frame.enter(copies[y], found.layouts[0] or ())

    def _product(self, found: Pointwise, x: ir.Value, rows: Rows) -> ir.Value:
        op, (_, weights, bias) = self.op, operands(found.node, 3)
        outputs, inputs = map(int, self.facts.dims(weights)[:2])
        matrix = op.Transpose(op.Reshape(weights, [outputs, inputs]), perm=[1, 0])
        y = op.MatMul(rows.reshape(x, [inputs]), matrix)
        name_after(y, found.node)
        return shaped(y if bias is None else op.Add(y, bias), [1, rows.symbol, outputs])

    def _scaling(self, found: Scaling, x: ir.Value) -> ir.Value:
        op, (_, scale, bias, mean, variance) = self.op, operands(found.node, 5)
        epsilon = constant(op, attribute(found.node, "epsilon", 1e-5), FLOAT)
        factor = op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))
        shape = [-1, *[1] * len(features(found.reads[0][1])[1:])]
        factor, offset = (
            op.Reshape(y, shape) for y in (factor, op.Sub(bias, op.Mul(mean, factor)))
        )
        return op.Add(op.Mul(x, factor), offset)

    def _rotation(self, found: Rotation, x: ir.Value, *given: ir.Value) -> ir.Value:
        op, frame, half = self.op, self.frame, found.half
        interleaved = bool(attribute(found.node, "interleaved"))
        halves = [
            op.Gather(self.facts.view(op, table), given[0]) for table in found.tables
        ] or given
        cosines, sines = (op.Unsqueeze(y, [2 + interleaved]) for y in halves)
        signs = np.array([[1, 1], [-1, 1]], np.float32).reshape(
            2, *((1, 2) if interleaved else (2, 1))
        )
        tables = [
            op.Mul(y, constant(op, own)) for y, own in zip((cosines, sines), signs, strict=True)
        ]
        size = math.prod(features(found.reads[0][1])) // found.heads
        inputs = [
            frame.reshape(x, [found.heads, size], ()),
            *(frame.reshape(y, [2 * half], ()) for y in tables),
        ]
        for value in inputs:
            value.dtype = FLOAT
        return emit(op, Rotary(interleaved), *inputs)

    def _unpadded(self, found: FoundUnpadding, x: ir.Value) -> ir.Value:
        op, frame = self.op, self.frame
        steps = frame.reshape(x, features(found.reads[0][1]), ())
        if frame.lengths is not self.lengths:
            steps = frame.part(within(op, self.lengths, frame.sizes["T"])).take(steps)
        wrong = op.Or(op.Less(self.lengths, 0), op.Greater(self.lengths, frame.sizes["T"]))
        expected = "lengths from 0 to the number of steps"
        return guard_tensor(op, steps, wrong, found.node.op_type, expected)

    def _recurrence(self, found: FoundRecurrence, x: ir.Value) -> list[ir.Value]:
        op, frame, node = self.op, self.frame, found.node
        steps = frame.reshape(x, features(found.reads[0][1]), ())
        operator, rest = _operator_for(node), _weights_and_states(op, node, self.facts)
        if frame.lengths is self.lengths:
            return standard.on_steps(op, operator, steps, self.lengths, *rest)
        # More positions are computed than the recurrence has. It gives zeros at the others.
        part = frame.part(within(op, self.lengths, frame.sizes["T"]))
        y, *finals = standard.on_steps(op, operator, part.take(steps), self.lengths, *rest)
        return [part.put_back(y), *finals]

    def _read(self, value: ir.Value, layout: Layout, rows: Rows) -> ir.Value:
        if value in self.packed and self.region.reads_as_is(value, layout):
            return rows.reshape(self.packed[value], features(layout))
        if (key := (value, layout, rows)) not in self._entered:
            self._entered[key] = rows.enter(self.facts.view(self.op, value), layout)
        return self._entered[key]

    def _unpack(self, old: ir.Value, packed: ir.Value) -> None:
        op, frame, layout = self.op, self.frame, self.region.layouts[old]
        if old.is_graph_output():
            hand_out(op, old, frame.leave(packed, layout, frame.real))
            self.zeroed[str(old.name)] = layout
        padded = None
        for node, index in list(old.uses()):
            if node not in self.region.replaced:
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
