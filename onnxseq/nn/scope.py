"""The state of one build, and what every layer asks of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxseq.errors import InputError
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, Dim, cast, dims
from onnxseq.graph.definition import Operator
from onnxseq.graph.emit import emit, new_builder
from onnxseq.nn.flow import Flow, Flows, Refusal, flows, one_tensor

if TYPE_CHECKING:
    from onnxseq.nn.layer import Layer

STEPS = "steps"  # The key of a sequence's length among the ample sizes.


class FixSizes(Exception):
    """Asks for a new build in which these input sizes are the example's."""

    def __init__(self, symbols: frozenset[str]) -> None:
        self.symbols = symbols


class Scope:
    def __init__(self, root: Layer, free_sizes: Mapping[str, int]) -> None:
        self.op = new_builder()
        self.inside = False  # of VariableLength
        self.free_sizes = free_sizes  # The input sizes that may still be fixed.
        self.example_sizes: dict[str, int] = {}  # The free sizes, the batches' and their steps'.
        self.batch_sizes: set[str] = set()
        self.equal_sizes: list[tuple[str, str]] = []
        self.ample_sizes: Counter[str] = Counter()
        self.step_stride = 1  # How many input steps one step stands for by now.
        self._strides: dict[ir.Value, int] = {}
        self.mixes_batch = False
        self.runs_user_code = False
        self.weight_files: list[Path] = []  # The external data of the graphs that it wraps.
        self.unchecked: dict[ir.Value, ir.Value] = {}  # Rows before their count was checked.
        self._names: dict[int, str] = {}  # Layers that hold one array share its first name.
        for name, array in root.weights().items():
            self._names.setdefault(id(array), name)
        self._initializers: dict[str, ir.Value] = {}
        self._path: list[str] = []
        self._layers: list[Layer] = []

    @property
    def label(self) -> str:
        """The current layer, and its place in the tree."""
        place = ".".join(filter(None, self._path))
        return self._layers[-1]._label() + (f" at {place}" if place else "")

    def apply(self, layer: Layer, x: Flows, name: str = "") -> Flows:
        self._path.append(name)
        self._layers.append(layer)
        try:
            self.step_stride = self._stride_of(x)  # Branches do not stride over each other.
            y = layer._build(self, x)
            self.step_stride = self._stride_of(y)
            return y
        except Refusal as refusal:
            raise InputError(f"{self.label}: {refusal}") from None
        finally:
            self._path.pop()
            self._layers.pop()

    def _stride_of(self, x: Flows) -> int:
        known = (self._strides.setdefault(flow.value, self.step_stride) for flow in flows(x))
        return max(known, default=self.step_stride)

    def emit(self, operator: Operator, *inputs: ir.Value | None) -> Any:
        return emit(self.op, operator, *inputs)

    def weight(self, key: str) -> Any:
        """The current layer's weight, or None if it has none by that name."""
        return self.weight_of(self._layers[-1], key)

    def weight_of(self, layer: Layer, key: str) -> Any:
        if key not in layer._weights:
            return None
        name = self._names[id(layer._weights[key])]
        if name not in self._initializers:
            self._initializers[name] = self.op.initializer(ir.tensor(layer._weights[key]), name)
        return self._initializers[name]

    def axis(self, x: Flow, axis: int) -> int:
        """Where an axis that a layer works along is in `x.value`."""
        if not -x.rank <= axis < x.rank:
            raise Refusal(f"expected an input with an axis {axis}, got one of rank {x.rank}")
        if x.lengths is not None and not self.inside and (axis >= 0 or axis == -x.rank):
            raise Refusal("got a ragged batch: wrap the layer in VariableLength")
        position = axis % x.rank + x.stacked
        if not self.inside and _symbols(dims(x.value)[position]) & self.batch_sizes:
            self.mixes_batch = True
        return position

    def floats(self, x: Flows, *, keep_double: bool = False) -> Flow:
        """Weights and recurrences are float32, so float64 is converted on its way to them."""
        x = one_tensor(x)
        if x.dtype not in (FLOAT, ir.DataType.DOUBLE):
            raise Refusal(f"expected float32 or float64, got {x.dtype.numpy()}")
        return x if keep_double else x.holding(cast(self.op, x.value, FLOAT))

    def features(self, x: Flows, count: int) -> Flow:
        """`x` as float32, whose last axis has `count` entries."""
        x = self.floats(x)
        if x.lengths is not None and x.rank == 1:
            raise Refusal(f"expected steps of {count} features, got steps that are single numbers")
        self.expect_size(dims(x.value)[self.axis(x, -1)], count, f"{count} features")
        return x

    def expect_size(self, dim: Dim, size: int, expected: str) -> bool:
        """Whether `dim` is certain to be `size`. Inputs that decide it stop being dynamic."""
        if isinstance(dim, int):
            if dim != size:
                raise Refusal(f"expected {expected}, got {dim}")
            return True
        if (symbols := _symbols(dim)) and symbols <= self.free_sizes.keys():
            raise FixSizes(symbols)
        return False

    def link_sizes(self, a: Dim, b: Dim) -> bool:
        """Notes that two sizes must be equal, and says whether that is certain already."""
        if isinstance(b, int):
            return self.expect_size(a, b, f"matching sizes, one of which is {b}")
        if isinstance(a, int):
            return self.link_sizes(b, a)
        if a.value is not None and a != b and b.value is not None:
            if {a.value, b.value} <= self.free_sizes.keys() | self.batch_sizes:
                self.equal_sizes.append((a.value, b.value))
            elif (symbols := _symbols(a) | _symbols(b)) <= self.free_sizes.keys():
                self._fix_unless_alike(a, b, symbols)
        return a.value is not None and a == b

    def _fix_unless_alike(self, a: Any, b: Any, symbols: frozenset[str]) -> None:
        """Sizes that differ by a formula could be neither declared nor generated."""
        alike = dict.fromkeys(symbols, 1000)
        if a.evaluate(alike) != b.evaluate(alike):
            raise FixSizes(symbols)
        first, *others = sorted(symbols)
        self.equal_sizes += [(first, other) for other in others]

    def needs(self, dim: Dim, count: int) -> None:
        """Notes that a window takes `count` entries of an axis, for generating inputs."""
        for symbol in _symbols(dim):
            self.ample_sizes[symbol] += count

    def needs_steps(self, count: int) -> None:
        self.ample_sizes[STEPS] += count * self.step_stride

    def same_lengths(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """`a`, once `b` is known to equal it."""
        if a is b:
            return a
        op, expected = self.op, "sequences of the same lengths in each entry"
        self.link_sizes(dims(a)[0], dims(b)[0])
        a = checks.guard(op, a, checks.differs(op, op.Shape(a), op.Shape(b)), self.label, expected)
        return checks.guard(op, a, checks.differs(op, a, b), self.label, expected)


def _symbols(dim: Dim) -> frozenset[str]:
    return frozenset() if isinstance(dim, int) else dim.free_symbols()
