"""The shape of each value in a graph, for every input that is not empty and that the graph takes.

One run gives the ranks, and the values that cannot change. A size that no rule explains becomes a
symbol of its own, so `min(steps, 256)` is not taken for `steps` because a short run made it so.
onnx_shape_inference will not do for that: it assumes that a Slice stays in range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.analysis import shape_rules, size_arithmetic
from onnxseq.analysis.algebra import Algebra, Size, fixed, number
from onnxseq.model.for_training import is_idle
from onnxseq.model.nodes import attribute, kind, needed

_MOST_ENTRIES = 16  # of a tensor whose contents are followed: a shape, or a part of one
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Shapes:
    def __init__(self, graph: ir.Graph, run: Mapping[ir.Value, np.ndarray], strict: bool) -> None:
        """`run` has an array for each input and each result that is a tensor.

        Unless `strict`, two sizes that vary and broadcast with each other are taken to be equal.
        Were one of them 1, a packed model would fail.
        """
        self.strict = strict
        self.algebra, self._run, self._opsets = Algebra(), run, graph.opset_imports
        self._shapes: dict[ir.Value, list[Size]] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}
        #: The values that are the same in every run. An input with a default is not.
        self.steady: set[ir.Value] = set()
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self._shapes[value] = list(map(number, value.const_value.shape.numpy()))
                self.steady.add(value)
        for value in (x for x in graph.inputs if x in run):
            self._shapes[value] = [
                number(n)
                if _is_declared(value, i)
                else self.algebra.symbol((value, i), n, **{_sign(value, i): True})
                for i, n in enumerate(run[value].shape)
            ]
        for node in graph:
            self._follow(node)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value in self._shapes

    def dims(self, value: ir.Value) -> list[Size]:
        return list(map(self.algebra.simplest, self._shapes[value]))

    def array(self, value: ir.Value) -> np.ndarray:
        """What the run gave."""
        if value in self._run:
            return self._run[value]
        assert value.const_value is not None
        return value.const_value.numpy()

    def seen_shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._run[value].shape if value in self._run else ()

    def constant(self, value: ir.Value | None) -> Any:
        """Its Python value, or None unless it is steady."""
        return self.array(value).tolist() if value is not None and value in self.steady else None

    def contents(self, value: ir.Value) -> np.ndarray:
        """The entries of a small tensor of integers, as sizes."""
        array, algebra = self.array(value), self.algebra
        if value in self.steady:
            entries = list(map(number, array.flat))
        elif value in self._contents:
            entries = list(map(algebra.simplest, self._contents[value].flat))
        else:
            entries = [algebra.symbol((value, "entry", i), n) for i, n in enumerate(array.flat)]
        return np.array(entries, object).reshape(array.shape)

    def is_small(self, value: ir.Value | None) -> bool:
        """Whether it has `contents`."""
        if value is None or value not in self or None in map(fixed, self.dims(value)):
            return False
        return (array := self.array(value)).dtype.kind in "biu" and array.size <= _MOST_ENTRIES

    def _follow(self, node: ir.Node) -> None:
        outputs, inputs = [y for y in node.outputs if y in self._run], needed(node)
        is_random = any(word in node.op_type for word in _RANDOM) and not is_idle(node)
        if not is_random and all(x in self.steady for x in inputs):
            self._shapes |= {y: list(map(number, self._run[y].shape)) for y in outputs}
            self.steady.update(outputs)
            return
        found: Sequence[Sequence[Size | None]] = []
        if all(x is None or x in self for x in node.inputs) and node.outputs[0] in self._run:
            found = shape_rules.RULES.get(kind(node), Shapes._ask_onnx)(self, node)
        for y in outputs:
            index, seen = node.outputs.index(y), self._run[y].shape
            sizes = found[index] if index < len(found) else ()
            sizes = sizes if len(sizes) == len(seen) else [None] * len(seen)
            self._shapes[y] = [
                size
                if size is not None and self.algebra.seen(size) == n
                else self.algebra.symbol((y, axis), n, nonnegative=True)
                for axis, (size, n) in enumerate(zip(sizes, seen, strict=True))
            ]
        if self.is_small(y := node.outputs[0]):
            self._note_contents(y, size_arithmetic.evaluate(self, node))

    def _note_contents(self, value: ir.Value, entries: np.ndarray | None) -> None:
        seen = self._run[value].ravel().tolist()
        if entries is None or None in entries or list(map(self.algebra.seen, entries)) != seen:
            return
        self._contents[value] = entries
        if None not in map(fixed, entries):
            self.steady.add(value)

    def _ask_onnx(self, node: ir.Node) -> shape_rules.Found:
        """onnx's inference passes a symbol on where it is sure, and does no arithmetic."""
        if node.domain:
            return shape_rules.of_call(self, node) if node.overload else []
        inputs = [x for x in node.inputs if x is not None]
        named = {str(size): size for x in inputs for size in self.dims(x)}
        types = {
            str(x.name): onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(self.array(x).dtype),
                [str(size) if fixed(size) is None else fixed(size) for size in self.dims(x)],
            )
            for x in inputs
        }
        data = {
            str(x.name): onnx.numpy_helper.from_array(self.array(x))
            for x in inputs
            if x in self.steady and self.is_small(x)
        }
        results = {}
        with suppress(Exception):  # It then knows nothing. Its errors share no base.
            schema = onnx.defs.get_schema(node.op_type, self._opsets[""])
            proto = ir.serde.serialize_node(node)
            results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        return [
            [
                number(dim.dim_value) if dim.HasField("dim_value") else named.get(dim.dim_param)
                for dim in results.get(str(y.name), onnx.TypeProto()).tensor_type.shape.dim
            ]
            for y in node.outputs
        ]


def _sign(value: ir.Value, axis: int) -> str:
    """An axis that is continued, as that of a cache is, may be empty when the batch is not."""
    rank, pending = len(value.shape or ()), list(value.uses())
    while rank > 2 and pending:
        node, place = pending.pop()
        is_joined = kind(node) == "Concat" and attribute(node, "axis") % rank == axis
        if is_joined or (place > 2 and axis == 2 and node.op_type.endswith("Attention")):
            return "nonnegative"
        pending += node.outputs[0].uses() if kind(node) in ("Identity", "Cast") else ()
    return "positive"


def _is_declared(value: ir.Value, axis: int) -> bool:
    """onnxruntime holds an input to its declared numbers. Names prove nothing."""
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
    return isinstance(size, int) and size >= 0
