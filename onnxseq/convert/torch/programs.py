"""Tells whether two traces compute the same, by their operations and not by their results."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import SymInt
from torch.fx import Node

from onnxseq.convert.torch import formulas, internals
from onnxseq.convert.torch.trace import Trace

# Each gives its first input back, if that has the shape and the type of the result.
_RESIZES = {"slice", "narrow", "view", "reshape", "expand", "repeat"}
_RESIZES |= {"contiguous", "clone", "alias"}
_PADS = {"pad", "constant_pad_nd"}


def same_program(first: Trace, second: Trace, sizes: Mapping[str, np.ndarray]) -> bool:
    """Whether they do at all of these `sizes`, once the steps that do nothing there are dropped."""
    numbers: dict[Hashable, int] = {}
    try:
        results = [_Numbering(trace, sizes, numbers).results() for trace in (first, second)]
    except KeyError:  # A size cannot be worked out.
        return False
    return results[0] == results[1] and first.output_names == second.output_names


class _Numbering:
    """Gives values one number if the same operation makes them from the same values."""

    def __init__(
        self, trace: Trace, sizes: Mapping[str, np.ndarray], numbers: dict[Hashable, int]
    ) -> None:
        self.trace, self.sizes, self.numbers = trace, dict(sizes), numbers
        self.known: dict[Node, Hashable] = {}

    def results(self) -> list[Hashable]:
        """Those of the outputs, and of the operations that change a tensor in place."""
        nodes = list(self.trace.program.graph.nodes)
        for node in nodes:
            self.known[node] = self._number(node)
        return [self.known[n] for n in nodes if n.op == "output" or internals.changes_in_place(n)]

    def _number(self, node: Node) -> Hashable:
        value = node.meta.get("val")
        if node.op == "placeholder":
            constants = self.trace.program.graph_signature.inputs_to_lifted_tensor_constants
            if node.name not in constants:
                return node.name
            array = self.trace.program.constants[constants[node.name]].detach().numpy()
            return array.dtype, array.shape, array.tobytes()
        if (same := self._unchanged_input(node)) is not None:
            return self.known[same]
        key = (str(node.target), self._key(node.args), self._key(tuple(node.kwargs.items())))
        number = self.numbers.setdefault(key, len(self.numbers))
        term = internals.term_of(value, self.trace.names) if isinstance(value, SymInt) else None
        if term is None or not formulas.is_computable(term):
            return "node", number
        if isinstance(term, str) and term not in self.sizes:  # It depends on values.
            points = len(next(iter(self.sizes.values())))
            self.sizes[term] = np.random.default_rng(number).integers(1, 2**20, points)
        return self._key(value)

    def _key(self, argument: Any) -> Hashable:
        if isinstance(argument, Node):
            return self.known[argument]
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        if not isinstance(argument, SymInt):
            return repr(argument)
        values = formulas.evaluate(internals.term_of(argument, self.trace.names), self.sizes)
        return repr(int(values.flat[0])) if values.min() == values.max() else values.tobytes()

    def _unchanged_input(self, node: Node) -> Node | None:
        name, args = str(node.target).removeprefix("aten.").partition(".")[0], list[Any](node.args)
        if name in _PADS:  # A margin may be negative, so the shape does not tell.
            return args[0] if all(self._key(margin) == "0" for margin in args[1]) else None
        inputs = args[0] if name == "cat" else args[:1] if name in _RESIZES else []
        return next((x for x in inputs if self._form(x) == self._form(node)), None)

    def _form(self, node: Node) -> Hashable:
        return node.meta["val"].dtype, self._key(tuple(node.meta["val"].shape))
