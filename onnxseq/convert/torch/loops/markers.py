"""The placeholder nodes that mark a loop in a trace, for `lowering` to gather into a `Loop`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxseq.convert.torch import internals

DOMAIN = "onnxseq.loop"


class Markers:
    """Those of one loop, whose first `peeled` rounds of `count` have run already."""

    def __init__(self, number: int, count: Any, peeled: int) -> None:
        self.number, self.trips = number, torch.sym_max(count - peeled, 0)
        (self._round,) = self._node("Round", [_number(count)], [_SCALAR], peeled=peeled)
        self.counter = internals.counted(self._round, below=count - peeled)
        self._carried: list[Tensor] = []
        self._end: Tensor | None = None

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def carried(self, initial: Tensor, shape: Sequence[Any]) -> Tensor:
        """What the round before has left, or `initial` in the first."""
        form, slot = (initial.dtype, shape), len(self._carried)
        self._carried += self._node("Carried", [initial, self._round], [form], slot=slot)
        return self._carried[-1]

    def end(self, left: Sequence[Tensor], shapes: Sequence[Sequence[Any]]) -> Sequence[Tensor]:
        """Takes what a round leaves for each `carried`, and gives what the last has left."""
        forms = [_SCALAR, *((x.dtype, shape) for x, shape in zip(left, shapes, strict=True))]
        self._end, *finals = self._node("End", [self._round, *self._carried, *left], forms)
        return finals

    def uneven_axes(self, item: Tensor) -> list[int]:
        """Those whose size may differ from round to round."""
        return [k for k, n in enumerate(item.shape) if internals.is_as_recent(n, self.counter)]

    def stacked(self, item: Tensor) -> Tensor:
        """`item` of every round, along a new first axis."""
        shape = [self.trips, *item.shape]
        sizes = torch.stack([_number(n) for n in shape])
        return self._node("Stacked", [item, self._end, sizes], [(item.dtype, shape)])[0]

    def joined(self, item: Tensor, axis: int) -> Tensor:
        """`item` of every round, end to end along its one uneven axis."""
        shape = list[Any](item.shape)
        total = internals.counted(self.stacked(_number(shape[axis])).sum())
        empty = torch.zeros([*shape[:axis], 0, *shape[axis + 1 :]], dtype=item.dtype)
        shape[axis] = total
        return self._node("Joined", [item, self._end, empty], [(item.dtype, shape)], axis=axis)[0]

    def _node(self, kind: str, inputs: Any, forms: Sequence[Any], **attributes: int) -> Any:
        dtypes, shapes = [dtype for dtype, _ in forms], [list(shape) for _, shape in forms]
        return torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{kind}",
            inputs,
            {"loop": self.number, **attributes},
            dtypes=dtypes,
            shapes=shapes,
            version=1,
        )


def is_carried(node: torch.fx.Node) -> bool:
    return node.kwargs.get("domain") == DOMAIN and node.args[1] == "Carried"


_SCALAR = torch.int64, ()


def _number(size: Any) -> Tensor:
    return torch.full((), size, dtype=torch.int64)
