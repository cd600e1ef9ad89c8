"""Layers that arrange other layers, or the entries of a table."""

from __future__ import annotations

from operator import index
from typing import Any

from onnxseq.errors import Error
from onnxseq.graph.building import dims
from onnxseq.nn.custom import as_layer
from onnxseq.nn.flow import Flow, Flows, Refusal, table
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.ops import narrow_table


class _Container(Layer):
    def __init__(self, /, *layers: Any, **named: Any) -> None:
        super().__init__()
        children = {str(place): layer for place, layer in enumerate(layers)} | named
        for name in named:
            if not name or name.isdecimal() or "." in name:  # Two weights could get one name.
                raise Error(
                    f"expected a layer's name to be no number and have no dot, got {name!r}"
                )
        self._adopt({name: as_layer(layer) for name, layer in children.items()})

    def __getitem__(self, key: int | str) -> Layer:
        return self._children[key if isinstance(key, str) else list(self._children)[index(key)]]

    def __len__(self) -> int:
        return len(self._children)


class Sequential(_Container):
    """Feeds each layer's output to the next. A keyword names a layer, and so its weights."""

    def _build(self, scope: Scope, x: Flows) -> Flows:
        for name, layer in self._children.items():
            x = scope.apply(layer, x, name)
        return x


class Branch(_Container):
    """Gives the same input to every layer, and returns the table of their outputs."""

    def _build(self, scope: Scope, x: Flows) -> Flows:
        return tuple(scope.apply(layer, x, name) for name, layer in self._children.items())


class Parallel(_Container):
    """Gives entry `i` of a table to layer `i`, and returns the table of their outputs."""

    def _build(self, scope: Scope, x: Flows) -> Flows:
        if len(entries := table(x)) != len(self):
            raise Refusal(f"expected a table of {len(self)} entries, got {len(entries)}")
        pairs = zip(self._children.items(), entries, strict=True)
        return tuple(scope.apply(layer, entry, name) for (name, layer), entry in pairs)


class Identity(Layer):
    """Returns its input."""

    def __init__(self) -> None:
        super().__init__()

    def _build(self, scope: Scope, x: Flows) -> Flows:
        return x


class NarrowTable(Layer):
    """A window over the entries of a table, or over the sequences of a ragged batch."""

    def __init__(self, start: int, length: int = 1) -> None:
        super().__init__(start, length)
        self._operator = narrow_table.NarrowTable(start, length)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        if isinstance(x, Flow) and x.lengths is not None and not scope.inside:
            scope.mixes_batch = True
            scope.needs(dims(x.lengths)[0], self._operator.needed)
            return Flow(*scope.emit(self._operator, x.value, x.lengths))
        entries = table(x)
        return entries[self._operator.bounds(len(entries), "entries")]


class Select(NarrowTable):
    """One entry of a table, or one sequence of a ragged batch."""

    def __init__(self, index: int) -> None:
        Layer.__init__(self, index)
        self._expect_integers(index=index)
        self._operator = narrow_table.NarrowTable(index)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        if not isinstance(x, Flow) and len(x) < self._operator.needed:
            raise Refusal(f"expected a table of at least {self._operator.needed}, got {len(x)}")
        window = super()._build(scope, x)
        return Flow(window.value) if isinstance(window, Flow) else window[0]
