"""Sizes at run time, from tensors that do not wait for the packed ones."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import onnx_ir as ir
import sympy

from onnxseq.analysis.algebra import Size
from onnxseq.graph.building import Op, size, vector
from onnxseq.packing.match.region import Region


class Origins:
    """Where the sizes can be read: those of the inputs, the batch, and the steps and keys."""

    def __init__(self, region: Region) -> None:
        facts, graph = region.facts, region.graph
        self.simplest, self.floors = facts.algebra.simplest, facts.algebra.floors
        grids = (size for found in region.padding.attentions for size in found.grid)
        wanted = {self.simplest(size) for size in (*region.sizes_in_use(), *grids)}
        wanted |= {symbol for size in wanted for symbol in size.free_symbols}
        wanted |= {
            self.simplest(self.floors[n][0]).as_coeff_Add()[1] for n in wanted & {*self.floors}
        }
        self.places: dict[Size, tuple[ir.Value, int]] = {}
        for x in graph.inputs:
            self._note(x, facts.shape(x) or ())
        for y in (y for node in graph for y in node.outputs):
            if not (wanted := {size for size in wanted if not self.has(size)}):
                break
            if not region.waits_for_packing(y):
                self._note(y, [size if size in wanted else None for size in facts.shape(y) or ()])

    def has(self, size: Size) -> bool:
        size = self.simplest(size)
        return size in self.places or all(map(self._has_symbol, size.free_symbols))

    def _has_symbol(self, symbol: Size) -> bool:
        if symbol in self.places or symbol not in self.floors:
            return symbol in self.places
        top = self.simplest(self.floors[symbol][0])
        # An equation may have put what it is made from in terms of itself, or of later symbols.
        return all(str(x) < str(symbol) for x in top.free_symbols) and self.has(top)

    def _note(self, x: ir.Value, shape: Iterable[Size | None]) -> None:
        for axis, own in enumerate(shape):
            if own is not None and own.free_symbols:
                self.places.setdefault(own, (x, axis))


class Measures:
    def __init__(self, op: Op, origins: Origins) -> None:
        self.op, self.origins = op, origins
        self._known: dict[Size, ir.Value] = {}

    def __call__(self, wanted: Size) -> ir.Value:
        """As `int64[1]`."""
        if (wanted := self.origins.simplest(wanted)) not in self._known:
            self._known[wanted] = self._measured(wanted)
        return self._known[wanted]

    def shape(self, sizes: Sequence[Size]) -> ir.Value:
        return vector(self.op, *(int(n) if n.is_Integer else self(n) for n in sizes))

    def _measured(self, wanted: Size) -> ir.Value:
        if wanted.is_Integer:
            return vector(self.op, int(wanted))
        if wanted in self.origins.places:
            return size(self.op, *self.origins.places[wanted])
        if wanted in self.origins.floors:
            top, divisor = self.origins.floors[wanted]
            return self.op.Div(self.op.Sub(self(top), self.op.Mod(self(top), divisor)), divisor)
        parts = [wanted.base] * wanted.exp if isinstance(wanted, sympy.Pow) else wanted.args
        join = self.op.Add if isinstance(wanted, sympy.Add) else self.op.Mul
        return functools.reduce(join, map(self, parts))
