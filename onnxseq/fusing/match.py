"""Grows each product, and each norm, into as much as one operator covers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxseq.fusing.formulas import activations_of, spelled_norms_of
from onnxseq.fusing.found import Found, Normalised
from onnxseq.fusing.products import parts_of, product_at, with_bias
from onnxseq.fusing.rows import Rows, other_operand
from onnxseq.model.for_training import idle_ratio
from onnxseq.model.nodes import attribute, is_used, kind, operands

_NORM_NODES = {
    "LayerNormalization": "layer",
    "RMSNormalization": "rms",
    "SimplifiedLayerNormalization": "rms",
}
Step = Callable[[Found], Iterable[Found | None]]


class Matcher:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._taken: set[ir.Value] = set()
        self._products: list[Found] = []
        for found in filter(None, (product_at(node, rows) for node in rows.graph)):
            found = self._grown(found, self._biased)
            cut = (parts_of(whole, rows) for whole in self._views(found))
            parts = next(
                (parts for parts in cut if parts and all(map(self._is_sound, parts))), None
            )
            self._products += parts or [found]
        self._by_node = {found.values[0].producer(): found for found in self._products}
        self._by_result = {found.y: found for found in self._products}

    def blocks(self) -> Iterator[Found]:
        """Feed-forward blocks go first, since a part of one would pass for a block of its own."""
        for found in self._free_products():
            if (block := self._grown(found, self._feed_forwards)) is not found:
                yield self._take(block)
        for found in self._free_products():
            yield self._take(self._grown(found, self._activated))
        for x in self._normalised_values():
            starts = [Found(x)]
            if (node := x.producer()) and kind(node) == "Add" and node.inputs[0]:
                starts[:0] = self._summed(Found(node.inputs[0]), [node])
            norms = (norm for start in starts for norm in self._normalised(start))
            if norm := next(filter(self._is_sound, norms), None):
                yield self._take(norm)

    def _free_products(self) -> Iterator[Found]:
        return (found for found in self._products if found.y not in self._taken)

    def _normalised_values(self) -> list[ir.Value]:
        """Those that a norm may start from."""
        values = []
        for node in self.rows.graph:
            if kind(node) in (*_NORM_NODES, "ReduceMean") and node.outputs[0] not in self._taken:
                x = base = operands(node, 1)[0]
                if kind(node) == "ReduceMean" and kind(x.producer()) in ("Pow", "Mul"):
                    base = x.producer().inputs[0]
                values += [x, *self.rows.views_behind(base)][::-1]
        return [x for x in dict.fromkeys(values) if self.rows.holds(x)]

    def _take(self, found: Found) -> Found:
        if found.norm is None:
            dropped = self._grown(found, self._dropped)
            longer = self._grown(self._grown(dropped, self._summed), self._normalised)
            found = found if longer is dropped else longer
        self._taken.update(found.values)
        return found

    def _grown(self, found: Found, step: Step) -> Found:
        longer = (after for before in self._views(found) for after in step(before) if after)
        return next(filter(self._is_sound, longer), found)

    def _views(self, found: Found) -> Iterator[Found]:
        """It, and it with each view that follows."""
        yield found
        while len(readers := self.rows.readers(found.y)) == 1 and self.rows.is_view(readers[0]):
            if readers[0].inputs[0] is not found.y:  # A CastLike that only takes its type.
                break
            yield (found := found.then(readers[0].outputs[0]))

    def _is_sound(self, found: Found) -> bool:
        """Whether nothing else needs its inner values, and the operator gives the right shape."""
        rows, nodes = self.rows, {value.producer() for value in found.values}
        if self._taken.intersection(found.values) or not rows.holds(found.y):
            return False
        if any(node is None or node.graph is not rows.graph for node in nodes):
            return False
        for value in found.values[:-1]:
            if value.is_graph_output() or not nodes.issuperset(rows.readers(value)):
                return False
        for value in (*found.shared, *found.values[:-1]):
            is_measured = any(kind(use.node) == "Shape" for use in value.uses())
            if is_measured and not (rows.width(value) and rows.arranged_like(found.x, value)):
                return False
        is_own = found.residual in found.values
        return not is_own and bool(rows.arranged_like(found.residual or found.x, found.y))

    def _biased(self, found: Found) -> Iterator[Found | None]:
        return (with_bias(found, reader, self.rows) for reader in self.rows.readers(found.y))

    def _activated(self, found: Found) -> Iterator[Found]:
        for function in activations_of(found.y, self.rows):
            yield found.then(*function.values, activation=function.name)

    def _dropped(self, found: Found, role: str = "dropout") -> Iterator[Found]:
        for reader in self.rows.readers(found.y):
            if ratio := idle_ratio(reader):
                yield found.then(reader.outputs[0], **{role: ratio})

    def _feed_forwards(self, first: Found) -> Iterator[Found]:
        for activated in self._activated(first):
            for gated in (activated, *self._gated(activated)):
                hidden = self._grown(gated, lambda x: self._dropped(x, "hidden_dropout"))
                for reader in self.rows.readers((hidden := list(self._views(hidden))[-1]).y):
                    down = self._by_node.get(reader)
                    if down and down.x is hidden.y:
                        up, *gate = hidden.linears
                        linears = (up, *down.linears, *gate)
                        yield from self._views(hidden.then(*down.values, linears=linears))

    def _gated(self, gate: Found) -> Iterator[Found]:
        rows = self.rows
        for reader in (reader for reader in rows.readers(gate.y) if kind(reader) == "Mul"):
            if (other := other_operand(reader, gate.y)) is None or not rows.holds(other):
                continue
            views = list(rows.views_behind(other))
            up = self._by_result.get(views.pop())
            if up is None or up.y in gate.values or rows.origin(up.x) is not rows.origin(gate.x):
                continue
            if rows.facts.dims(other) == rows.facts.dims(gate.y):
                linears = (*up.linears, *gate.linears)
                shared = tuple(dict.fromkeys((*up.shared, *gate.shared)))
                yield gate.then(*up.values, *views, *reader.outputs, linears=linears, shared=shared)

    def _summed(self, found: Found, readers: Iterable[ir.Node] = ()) -> Iterator[Found]:
        rows = self.rows
        for reader in readers or rows.readers(found.y):
            other = other_operand(reader, found.y) if kind(reader) == "Add" else None
            if other and rows.holds(other) and rows.facts.shape(other) == rows.facts.shape(found.y):
                yield found.then(*reader.outputs, residual=other)

    def _normalised(self, found: Found) -> Iterator[Found]:
        rows, x = self.rows, found.y
        if not rows.holds(x) or not rows.width(x):
            return
        for node in (node for node in rows.readers(x) if kind(node) in _NORM_NODES):
            given, *weights = operands(node, 3)
            is_last = attribute(node, "axis", -1) in (-1, len(rows.leading(x)))
            has_others = any(map(is_used, node.outputs[1:]))
            is_usual = attribute(node, "stash_type", 1) == 1 and not has_others
            are_vectors = all(rows.is_vector(w, x) for w in weights if w is not None)
            epsilon = attribute(node, "epsilon", 1e-5)
            if given is x and is_last and is_usual and are_vectors and 0 <= epsilon < float("inf"):
                norm = Normalised(_NORM_NODES[kind(node)], epsilon, *weights)
                yield found.then(node.outputs[0], norm=norm)
        for name, values, epsilon in spelled_norms_of(x, rows):
            spelled = found.then(*values, norm=Normalised(name, epsilon))
            yield self._with_vector(self._with_vector(spelled, "Mul", "scale"), "Add", "bias")

    def _with_vector(self, found: Found, op_type: str, role: str) -> Found:
        def step(before: Found) -> Iterator[Found]:
            for reader in self.rows.readers(before.y):
                vector = other_operand(reader, before.y) if kind(reader) == op_type else None
                if before.norm and self.rows.is_vector(vector, before.y):
                    changes: dict[str, Any] = {role: vector}
                    norm = before.norm._replace(**changes)
                    yield before.then(*reader.outputs, norm=norm)

        return self._grown(found, step)
