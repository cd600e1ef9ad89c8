"""A saved layer as one of ours, and what its rule may ask while the graph is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxseq.convert.saved.module import MAX_RANK, Module
from onnxseq.convert.saved.weights import Weights
from onnxseq.errors import Error, InputError
from onnxseq.graph.building import Op, reshape, vector
from onnxseq.model.rule_table import RuleTable
from onnxseq.nn.flow import Flow, Flows, Refusal, one_tensor
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope

MAX_ENTRIES = 10_000  # in a table, with those of the tables in it
MAX_APPLICATIONS = 100_000

Rule = Callable[["SavedLayer", Flows], Flows]
Rules = RuleTable[Rule]  # what each class does, by its name
shared = Rules()


@dataclass(frozen=True, eq=False)
class Slices(Flow):
    """The table of a tensor's slices along `axis`. Its length stays dynamic while it is whole."""

    axis: int = 0


@dataclass
class Build:
    """What the layers of one build tell each other."""

    scope: Scope
    input_tables: dict[tuple[int, ...], tuple[int, ...]]  # Their entries' ids, to their places.
    warnings: dict[str, str] = field(default_factory=dict)
    applications: int = 0
    steps: ir.Value | None = None  # Within a Sequencer, the lengths along the hidden axis.
    packed: bool = False  # Within VariableLength.
    mask_follows: bool = False  # Within ReverseUnreverse, which also reverses Torch7's mask.
    mask_withheld: bool = False  # Within MaskZero, which does not pass Torch7's mask on.


class SavedLayer(Layer):
    build: Build

    def __init__(self, module: Module, rules: Mapping[str, Rule], weights: Weights) -> None:
        super().__init__()
        self.module, self._rule = module, rules[module.kind]
        try:
            self._uses = {name: weights.take(view) for name, view in module.weights.items()}
        except Refusal as refusal:
            raise Error(f"{module}: {refusal}") from None
        self._weights = {name: use.stored for name, use in self._uses.items()}
        self.children = [SavedLayer(child, rules, weights) for child in module.children]
        self._adopt({str(index): child for index, child in enumerate(self.children)})

    def _label(self) -> str:
        return str(self.module)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        self.build.applications += 1
        if self.build.applications > MAX_APPLICATIONS:
            raise Error(f"the model applies layers more than {MAX_APPLICATIONS:,} times")
        y = self._rule(self, x)
        _check_extent(y)
        return y

    @property
    def scope(self) -> Scope:
        return self.build.scope

    @property
    def op(self) -> Op:
        return self.build.scope.op

    def child(self, index: int = 0) -> SavedLayer:
        if index >= len(self.children):
            raise Refusal(f"expected at least {index + 1} layer(s) in it, got {len(self.children)}")
        self.children[index].build = self.build
        return self.children[index]

    def run(self, index: int, x: Flows) -> Flows:
        """Applies a child."""
        return self.scope.apply(self.child(index), x, str(index))

    def use(self, make: Callable[..., Layer], *arguments: Any, on: Flows) -> Any:
        """Applies a layer of onnxseq.nn that has no weights, under this layer's name."""
        try:
            return make(*arguments)._build(self.scope, on)
        except Refusal:
            raise
        except Error as error:
            raise Refusal(str(error)) from None

    def shape(self, name: str, *ranks: int) -> tuple[int, ...]:
        """A weight's shape, which has one of `ranks` if any are given."""
        if name not in self._uses:
            raise Refusal(f"expected the file to give its {name}")
        if len(shape := self._uses[name].shape) not in (ranks or [len(shape)]):
            raise Refusal(f"expected its {name} to have rank {ranks[0]}, got {list(shape)}")
        return shape

    def weight(self, name: str, *shape: int) -> Any:
        """A weight in `shape`, or None. Its initializer keeps the file's layout."""
        if (use := self._uses.get(name)) is None:
            return None
        if math.prod(shape) != use.stored.size:
            raise Refusal(f"expected its {name} to be {list(shape)}, got {list(use.shape)}")
        op, value = self.op, self.scope.weight_of(self, name)
        if use.order != sorted(use.order):
            value = op.Transpose(op.Reshape(value, vector(op, *use.sizes)), perm=use.order)
        elif use.stored.shape == shape:
            return value
        return reshape(op, value, vector(op, *shape), shape)

    def is_table(self, x: Flows) -> bool:
        return not isinstance(x, Flow) or isinstance(x, Slices) or self.is_batch(x)

    def is_batch(self, x: Flows) -> bool:
        """Whether `x` is a ragged batch, which to the original is a table of sequences."""
        return isinstance(x, Flow) and x.lengths is not None and not self.scope.inside

    def tensor(self, x: Flows) -> Flow:
        if isinstance(x, Flow) and self.is_table(x):
            raise Refusal("expected one tensor, got a table")
        return one_tensor(x)

    def floats(self, x: Flows) -> Flow:
        return self.scope.floats(self.tensor(x), keep_double=True)

    def axis(self, x: Flow, dimension: int, sample_rank: int | None = None) -> int:
        """The axis for a dimension, which counts from 1, and skips a batch's if there is one."""
        is_batch = sample_rank is not None and x.rank == sample_rank + 1
        axis = x.rank + dimension if dimension < 0 else dimension - 1 + is_batch
        if dimension == 0 or not 0 <= axis < x.rank:
            raise Refusal(f"expected an input with a dimension {dimension}, got rank {x.rank}")
        return axis

    def across(self, x: Flow, axis: int) -> int:
        """Notes that the layer combines the entries along `axis`, and finds that in `x.value`."""
        if self.build.packed and x.lengths is not None and axis == 0:
            self.warn_of_leak("it works along packed rows")
        return self.scope.axis(x, axis)

    def warn(self, kind: str, message: str) -> None:
        self.build.warnings.setdefault(kind, f"{self.scope.label}: {message}")

    def warn_of_leak(self, cause: str) -> None:
        self.warn(
            "leak",
            f"{cause}, so Torch7's VariableLength lets samples leak into each other here. "
            "The exported model gives each sample the result that it has alone",
        )

    @contextmanager
    def setting(self, **state: Any) -> Iterator[None]:
        before = {name: getattr(self.build, name) for name in state}
        vars(self.build).update(state)
        try:
            yield
        finally:
            vars(self.build).update(before)


def _check_extent(y: Flows) -> None:
    """A few layers can double a table again and again."""
    pending, count = [(y, 0)], 0
    while pending:
        entry, depth = pending.pop()
        count += 1
        if count > MAX_ENTRIES + 1 or depth > MAX_RANK:
            raise InputError(
                f"a table has over {MAX_ENTRIES:,} entries, or nests over {MAX_RANK} deep"
            )
        if not isinstance(entry, Flow):
            pending += [(item, depth + 1) for item in entry]
        elif entry.rank > MAX_RANK:
            raise Refusal(f"expected a result of rank {MAX_RANK} at most")
