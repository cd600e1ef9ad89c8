"""What a few runs of a model, at different sizes, show about each value in it.

Exporters compute shapes in too many ways to follow on paper. A size that is 3, 4 and 2 when the
batch is 3, 4 and 2 is the batch, however it came about.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxseq.errors import Error
from onnxseq.model.nodes import kind, needed
from onnxseq.runtime.backends.onnxruntime import (
    new_options,
    open_session,
    translate,
    uses_extensions,
)
from onnxseq.runtime.feeds import Feeds

Size = tuple[int, ...]  # of one axis, in each run

# What lies behind one of these is the network's work, and not a mask or an index.
_HEAVY = ("MatMul", "Gemm", "Conv", "Einsum", "LSTM", "GRU", "RNN", "Attention")


def fixed(size: Size) -> int | None:
    return size[0] if len(set(size)) == 1 else None


class Facts:
    def __init__(self, model: ir.Model, probes: Sequence[Sequence[Feeds]]) -> None:
        """Uses the first set of `probes` that the model takes."""
        graph = model.graph
        self._shapes: dict[ir.Value, list[Size]] = {}
        self._dtypes: dict[ir.Value, ir.DataType] = {}
        self._arrays: dict[ir.Value, list[np.ndarray]] = {}
        self._successors: dict[ir.Value, ir.Value] = {}
        self._sources = {x: frozenset([x]) for x in graph.inputs if not x.is_initializer()}
        heavy: set[ir.Value] = set()
        for node in graph:
            inputs = [] if kind(node) in ("Shape", "Size") else needed(node)
            sources = frozenset().union(*map(self.sources, inputs))
            self._sources |= dict.fromkeys(node.outputs, sources)
            if sources and (any(h in node.op_type for h in _HEAVY) or heavy.intersection(inputs)):
                heavy.update(node.outputs)

        values = [value for value in self._sources if value.name]
        runs = _run(model, values, heavy, probes)
        self.runs = len(runs)
        for value, seen in zip(values, zip(*runs, strict=True), strict=True):
            if all(_is_numeric(array) and array.ndim == seen[0].ndim for array in seen):
                self._shapes[value] = list(zip(*(array.shape for array in seen), strict=True))
                self._dtypes[value] = ir.DataType.from_numpy(seen[0].dtype)
                if value not in heavy:
                    self._arrays[value] = list(seen)
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                self._shapes[value] = [self.always(n) for n in tensor.shape.numpy()]
                self._dtypes[value] = tensor.dtype

    def always(self, size: int) -> Size:
        return (size,) * self.runs

    def shape(self, value: ir.Value | None) -> list[Size] | None:
        return None if value is None else self._shapes.get(value)

    def dims(self, value: ir.Value) -> list[Size]:
        return self._shapes[value]

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._dtypes.get(value)

    def sources(self, value: ir.Value) -> frozenset[ir.Value]:
        """The inputs whose contents, and not only their shapes, reach `value`."""
        return self._sources.get(value, frozenset())

    def arrays(self, value: ir.Value) -> list[np.ndarray] | None:
        if value.is_initializer() and value.const_value is not None:
            return [value.const_value.numpy()] * self.runs
        return self._arrays.get(value)

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        if value is None or self.sources(value) or (arrays := self.arrays(value)) is None:
            return None
        return arrays[0] if all(np.array_equal(a, arrays[0]) for a in arrays[1:]) else None

    def is_zero(self, value: ir.Value) -> bool:
        """Whether it is zeros of any shape, rather than a weight that happens to be zero."""
        arrays = None if self.sources(value) or value.is_initializer() else self.arrays(value)
        return arrays is not None and not any(array.any() for array in arrays)

    def is_weight(self, value: ir.Value | None) -> bool:
        if value is None or self.sources(value) or (shape := self.shape(value)) is None:
            return False
        return all(map(fixed, shape))

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        self._successors[old] = new
        tables: list[Any] = [self._shapes, self._dtypes, self._arrays, self._sources]
        for table in tables:
            if old in table:
                table[new] = table[old]

    def current(self, value: ir.Value) -> ir.Value:
        """What stands for `value` after the rewrites so far."""
        while value in self._successors:
            value = self._successors[value]
        return value

    def view(self, op: Any, value: ir.Value) -> ir.Value:
        """`value` with the type and fixed sizes that were seen, for operators that need them."""
        seen = op.Identity(value)
        seen.dtype, seen.shape = self._dtypes[value], ir.Shape(map(fixed, self._shapes[value]))
        return seen


def _is_numeric(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf"


def _run(
    model: ir.Model,
    values: Sequence[ir.Value],
    heavy: set[ir.Value],
    probes: Sequence[Sequence[Feeds]],
) -> list[list[Any]]:
    proto, names = ir.to_proto(model), [str(value.name) for value in values]
    listed = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in listed)
    options = new_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = open_session(proto, options, extensions=uses_extensions(proto))

    def run(feeds: Feeds) -> list[Any]:
        return [
            np.broadcast_to(np.zeros((), x.dtype), x.shape) if v in heavy and _is_numeric(x) else x
            for v, x in zip(values, session.run(names, feeds), strict=True)
        ]

    failure = Error("there are no inputs to run the model on")
    for alternative in probes:
        try:
            return list(map(run, alternative))
        except Exception as error:
            failure = translate(error, "the model fails on the inputs tried, so give it samples")
    raise failure
