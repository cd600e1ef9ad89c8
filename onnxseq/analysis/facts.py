"""What is known of each value in a model: what holds for every input, and what one run gave.

A rewrite may rest on the first. The run only suggests what is worth doing.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.calls import note_bodies
from onnxseq.analysis.shapes import Shapes
from onnxseq.errors import CannotCheck
from onnxseq.model.constants import stored_tensor
from onnxseq.model.editor import exposing, take_over
from onnxseq.model.nodes import RESHAPES, attribute, kind, needed
from onnxseq.model.weight_store import array_of, store_weights
from onnxseq.runtime.backends.onnxruntime import (
    open_session,
    translate,
    uses_extensions,
)
from onnxseq.runtime.backends.options import new_options
from onnxseq.runtime.feeds import Feeds

# What lies behind one of these is the network's work, and not a mask or an index.
_HEAVY: tuple[str, ...] = ("MatMul", "Gemm", "Conv", "Einsum", "LSTM", "GRU", "RNN", "Attention")
_HEAVY += ("Dense", "FeedForward", "Projections")
_KEEP_ZEROS = {*RESHAPES, "Expand", "Tile", "Slice", "Gather", "Split", "Transpose", "Cast"}
# PyTorch's exporter stores literals as initializers, under such names.
_LITERAL_NAME = re.compile(r"(val|scalar_tensor\w*|convert_element_type\w*|const\w*)(_\d+)?")
_NUMERIC = re.compile(r"tensor\((bool|double|float|float16|u?int(8|16|32|64))\)")


class Facts:
    def __init__(self, model: ir.Model, probes: Iterable[Feeds], strict: bool = False) -> None:
        """Runs the first of `probes` that the model takes. `strict` is as for Shapes."""
        graph = model.graph
        note_bodies(model)
        self._successors: dict[ir.Value, ir.Value] = {}
        self._originals: dict[ir.Value, ir.Value] = {}
        self._sources = {x: frozenset([x]) for x in graph.inputs if not x.is_initializer()}
        self._learned = set(filter(_may_be_learned, graph.initializers.values()))
        self._heavy: set[ir.Value] = set()
        for node in graph:
            inputs = [] if kind(node) in ("Shape", "Size") else needed(node)
            sources = frozenset().union(*map(self.sources, inputs))
            self._sources |= dict.fromkeys(node.outputs, sources)
            if self._learned.intersection(inputs):
                self._learned.update(node.outputs)
            is_heavy = any(name in node.op_type for name in _HEAVY)
            if sources and (is_heavy or self._heavy.intersection(inputs)):
                self._heavy.update(node.outputs)
        self._shapes = Shapes(graph, self._run(model, probes), strict)
        self.algebra = self._shapes.algebra
        self.seen, self.equate = self.algebra.seen, self.algebra.equate

    def shape(self, value: ir.Value | None) -> list[Size] | None:
        value = value and self._original(value)
        return self._shapes.dims(value) if value is not None and value in self._shapes else None

    def dims(self, value: ir.Value) -> list[Size]:
        return self._shapes.dims(self._original(value))

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        if (value := self._original(value)) not in self._shapes:
            return None
        if value.const_value is not None:
            return value.const_value.dtype
        return ir.DataType.from_numpy(self._shapes.array(value).dtype)

    def sources(self, value: ir.Value) -> frozenset[ir.Value]:
        """The inputs without a default whose contents, and not only their shapes, reach `value`."""
        return self._sources.get(self._original(value), frozenset())

    def observed(self, value: ir.Value) -> np.ndarray | None:
        """What the run gave, unless it is the network's work."""
        value = self._original(value)
        is_kept = value in self._shapes and value not in self._heavy
        return self._shapes.array(value) if is_kept else None

    def is_steady(self, value: ir.Value) -> bool:
        """Whether it is the same for every input."""
        return self._original(value) in self._shapes.steady

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """What it is for every input."""
        return self.observed(value) if value is not None and self.is_steady(value) else None

    def literal(self, value: ir.Value | None) -> np.ndarray | None:
        """The same, unless training may change it."""
        return (
            None
            if value is None or self._original(value) in self._learned
            else self.constant(value)
        )

    def entries(self, value: ir.Value) -> list[Size] | None:
        """Of a shape that the model computes."""
        value = self._original(value)
        return list(self._shapes.contents(value).flat) if self._shapes.is_small(value) else None

    def is_zero(self, value: ir.Value) -> bool:
        """Whether it is zeros of any shape, rather than a weight that happens to be zero."""
        while (array := self.literal(value)) is None and (node := value.producer()):
            if kind(node) == "ConstantOfShape":
                fill = attribute(node, "value")
                return fill is None or not fill.numpy().any()
            if kind(node) not in _KEEP_ZEROS or node.inputs[0] is None:
                break
            value = node.inputs[0]
        return array is not None and not array.any()

    def is_weight(self, value: ir.Value | None) -> bool:
        """Whether it has one shape, and holds nothing of the batch."""
        if value is None or self.sources(value) or (shape := self.shape(value)) is None:
            return False
        return all(map(fixed, shape))

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        self._successors[old] = new
        if new not in self._shapes:
            self._originals[new] = self._original(old)

    def replace(self, op: Any, old: ir.Value, new: ir.Value) -> None:
        """Has `new` stand for `old`, in the graph and here."""
        self.inherit(take_over(op, old, new), old)

    def current(self, value: ir.Value) -> ir.Value:
        """What stands for `value` after the rewrites so far."""
        while value in self._successors:
            value = self._successors[value]
        return value

    def view(self, op: Any, value: ir.Value) -> ir.Value:
        """`value` as it now is, with its type and fixed sizes, for operators that need them."""
        typed = op.Identity(self.current(value))
        typed.dtype, typed.shape = self.dtype(value), ir.Shape(map(fixed, self.dims(value)))
        self._originals[typed] = self._original(value)
        return typed

    def _original(self, value: ir.Value) -> ir.Value:
        return self._originals.get(value, value)

    def _run(self, model: ir.Model, probes: Iterable[Feeds]) -> dict[ir.Value, np.ndarray]:
        store_weights(model)
        # onnxruntime would hand back a copy of each weight that is in a Constant node.
        stored = {
            x: t for x in self._sources if isinstance(t := stored_tensor(x), ir.ExternalTensor)
        }
        values = [value for value in self._sources if value.name and value not in stored]
        proto = exposing(model, [str(value.name) for value in values])
        options = new_options(threads=1)
        options.enable_cpu_mem_arena = False  # Any array that is kept would keep it all.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        session, failures = open_session(proto, options, extensions=uses_extensions(proto)), []
        # One result that numpy cannot hold, such as a bfloat16 one, would fail the whole run.
        numeric = {y.name for y in session.get_outputs() if _NUMERIC.fullmatch(y.type)}
        values = [value for value in values if value.name in numeric]
        names = [value.name for value in values]
        defaults = {
            x: x.const_value.numpy() for x in model.graph.inputs if x.const_value is not None
        }
        defaults |= {x: array_of(tensor) for x, tensor in stored.items()}
        for feeds in probes:
            try:
                arrays = zip(values, session.run(names, feeds), strict=False)
            except Exception as error:
                failures.append(translate(error, "could not check, give sample inputs"))
                continue
            return defaults | {
                value: np.broadcast_to(np.zeros((), x.dtype), x.shape)
                if value in self._heavy
                else x
                for value, x in arrays
                if x is not None
            }
        raise CannotCheck(*failures[0].args)


def _may_be_learned(initializer: ir.Value) -> bool:
    tensor = initializer.const_value
    if tensor is None or not tensor.dtype.is_floating_point():
        return False
    return len(tensor.shape) > 0 or not _LITERAL_NAME.fullmatch(str(initializer.name))
