"""Rebuilds the nodes of a region on packed tensors."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.analysis.facts import Size, fixed
from onnxseq.analysis.layout import Layout, features
from onnxseq.graph.building import INT64, Op, size
from onnxseq.model.editor import hand_out, take_over
from onnxseq.model.nodes import attribute, kind, needed, operands
from onnxseq.ops.rnn.standard import CELLS
from onnxseq.packing import masks
from onnxseq.packing.frame import Frame, shape_from
from onnxseq.packing.region import Region


class Rewriter:
    def __init__(self, op: Op, region: Region, symbol: str) -> None:
        self.op, self.region, self.facts = op, region, region.facts
        self.replaced = {n for step in region.steps.values() for n in (step.node, *step.covers)}
        self.packed: dict[ir.Value, ir.Value] = {}
        #: The outputs that have steps and now hold zeros at the padding, with their layouts.
        self.zeroed: dict[str, Layout] = {}
        self.sizes = {name: self._measure(seen) for name, seen in region.padding.sizes.items()}
        self.frame = self._frame(symbol)

    def run(self) -> None:
        region, frame = self.region, self.frame
        for node, step in region.steps.items():
            inputs = [self._read(value, layout) for value, layout in step.reads]
            results = step.build(self.op, frame, *inputs)
            for old, new, layout in zip(node.outputs, results, step.layouts, strict=False):
                if new is None or not old.name:
                    continue
                if layout is None:
                    self._replace(old, new)
                    continue
                is_copy = new not in inputs and kind(new.producer()) == kind(node)
                if is_copy and kind(node) not in ("Gemm", "Attention", *CELLS):
                    frame.declare(new, layout, self.facts.dtype(old))
                new.dtype = self.facts.dtype(old)  # type: ignore[assignment]
                self.packed[old] = frame.reshape(new, features(layout))
        self._restate_shapes()
        for old, packed in self.packed.items():
            self._unpack(old, packed)

    def _measure(self, seen: Size) -> ir.Value:
        """The batch or the steps, from the first tensor that enters the region and has them."""
        graph, steps = self.region.graph, self.region.steps.values()
        values = [*graph.inputs, *(y for n in graph if n not in self.replaced for y in n.outputs)]
        entering = {value for step in steps for value, _ in step.reads}
        having = [value for value in values if seen in (self.facts.shape(value) or ())]
        value = next((value for value in having if value in entering), having[0])
        return size(self.op, value, self.facts.dims(value).index(seen))

    def _frame(self, symbol: str) -> Frame:
        op, region, padding = self.op, self.region, self.region.padding
        if padding.lengths is not None:
            lengths = op.Cast(self.facts.view(op, padding.lengths), to=INT64)
            real = masks.from_lengths(op, lengths, self.sizes["T"])
            return Frame(op, self.sizes, real, real, lengths, symbol)
        picks = [
            operands(node, 2)[1]
            for node in region.graph
            if region.is_pick(node) and operands(node, 1)[0].producer() in region.steps
        ]
        biases = [self.facts.view(op, bias) for bias in padding.biases]
        real, kept = masks.from_biases(op, biases, self.sizes["B"], self.sizes["T"], picks)
        return Frame(op, self.sizes, real, kept, None, symbol)

    def _read(self, value: ir.Value, layout: Layout) -> ir.Value:
        if value in self.packed and self.region.reads_as_is(value, layout):
            return self.frame.reshape(self.packed[value], features(layout))
        return self.frame.enter(self.facts.view(self.op, self.facts.current(value)), layout)

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        self.facts.inherit(take_over(self.op, old, new), old)

    def _unpack(self, old: ir.Value, packed: ir.Value) -> None:
        op, frame, layout = self.op, self.frame, self.region.layouts[old]
        if old.is_graph_output():
            hand_out(op, old, frame.leave(packed, layout, frame.real))
            self.zeroed[str(old.name)] = layout
        padded = None
        for node, index in list(old.uses()):
            if self.region.is_pick(node):
                self._replace(node.outputs[0], frame.pick(packed, operands(node, 2)[1]))
            elif node not in self.replaced:
                padded = padded or frame.leave(packed, layout, frame.kept)
                self.facts.inherit(padded, old)
                node.replace_input_with(index, padded)

    def _restate_shapes(self) -> None:
        """A shape needs no padded tensor, and the mask's must not wait for the packed ones."""
        later = {output for node in self.replaced for output in node.outputs}
        for node in list(self.region.graph):
            if not later.intersection(needed(node)):
                continue
            x = operands(node, 1)[0]
            if kind(node) != "Shape":
                later.update(node.outputs)
            elif x.producer() in self.replaced or node in self.region.pinned:
                window = slice(attribute(node, "start"), attribute(node, "end"))
                parts = [self._factors(seen) for seen in self.facts.dims(x)[window]]
                if all(parts):
                    self._replace(node.outputs[0], shape_from(self.op, self.sizes, parts))
                    self.replaced.add(node)

    def _factors(self, seen: Size) -> list[str | int]:
        sizes = self.region.padding.sizes
        for symbols in ("", "B", "T", "BT"):
            rest: list[float] = list(seen)
            for symbol in symbols:
                rest = [n / m for n, m in zip(rest, sizes[symbol], strict=True)]
            if (count := fixed(tuple(map(round, rest)))) and set(rest) == {count}:
                return [*symbols, *[count] * (count > 1 or not symbols)]
        return []
