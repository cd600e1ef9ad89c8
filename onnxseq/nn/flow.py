"""A tensor as layers see it while a graph is being built."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxseq.errors import InputError
from onnxseq.graph.building import Dim, dims, dtype_of


@dataclass(frozen=True, eq=False)
class Flow:
    """Inside VariableLength a layer reasons about one sequence, while `value` holds the batch.

    With `lengths`, axis 0 of `value` is the steps of all sequences. If `stacked`, `value` has one
    row per sequence, on a leading axis that the layer does not see. Otherwise it is as it looks.
    """

    value: ir.Value
    lengths: ir.Value | None = None
    stacked: bool = False
    # The same before Replicate copied it, for consumers that broadcast.
    compact: ir.Value | None = None

    @property
    def shape(self) -> list[Dim]:
        return dims(self.value)[self.stacked :]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> ir.DataType:
        return dtype_of(self.value)

    def holding(self, value: ir.Value) -> Flow:
        """Another tensor with the same steps or rows."""
        return Flow(value, self.lengths, self.stacked)


Table = tuple["Flows", ...]
Flows = Flow | Table  # what a layer takes, and gives


def flows(tree: Flows) -> Iterator[Flow]:
    if isinstance(tree, Flow):
        yield tree
    else:
        for entry in tree:
            yield from flows(entry)


def map_flows(function: Callable[[Flow], Flow], tree: Flows) -> Flows:
    if isinstance(tree, Flow):
        return function(tree)
    return tuple(map_flows(function, entry) for entry in tree)


class Refusal(InputError):
    """What a layer expected. The scope adds which layer it was."""


def one_tensor(x: Flows) -> Flow:
    if not isinstance(x, Flow):
        raise Refusal(f"expected one tensor, got a table of {len(x)}")
    return x


def table(x: Flows) -> Table:
    if isinstance(x, Flow):
        got = "one tensor" if x.lengths is None else "a ragged batch"
        raise Refusal(f"expected a table, which is a tuple, got {got}")
    return x
