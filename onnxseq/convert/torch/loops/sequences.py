"""Stand-ins for ranges and lists whose length is symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import SymInt, Tensor

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.loops.markers import Markers
from onnxseq.errors import Error

Rounds = Callable[[Any, Callable[[Any], Any]], Iterator[Any]]  # a loop, from a count and its items


class Counted:
    """`size` items, of which `at` gives one. To iterate is to start a loop."""

    def __init__(self, rounds: Rounds, size: Any, at: Callable[[Any], Any]) -> None:
        self.rounds, self.size, self.at = rounds, size, at

    def __iter__(self) -> Iterator[Any]:
        return self.rounds(self.size, self.at)

    def __reversed__(self) -> Any:
        return self[::-1]

    def __bool__(self) -> bool:
        return bool(self.size > 0)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.at(index + self.size if isinstance(index, int) and index < 0 else index)
        places = Range(self.rounds, *_bounds(index, self.size))
        return Counted(self.rounds, places.size, lambda i: self.at(places.at(i)))


class Range(Counted):
    def __init__(self, rounds: Rounds, *bounds: Any) -> None:
        self.bounds = bounds
        start, stop, step = (*bounds, 1)[:3] if bounds[1:] else (0, *bounds, 1)
        span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        size = span if internals.same_size(stride, 1) else (span + stride - 1) // stride
        super().__init__(rounds, size, lambda i: start + i * step)


def _bounds(part: slice, size: Any) -> tuple[Any, Any, int]:
    step = operator.index(part.step or 1)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        return torch.sym_max(given + size, low) if given < 0 else torch.sym_min(given, high)

    first, last = (low, high)[:: 1 if step > 0 else -1]
    return bound(part.start, first), bound(part.stop, last), step


@dataclass(frozen=True)
class EachRound:
    """Tensors of a loop's round, which stand for those of all its rounds.

    It joins them with aten's operators, since `torch.stack` would take them for every round's.
    """

    loop: Markers
    items: Sequence[Tensor]

    def stacked(self) -> Tensor:
        if any(map(self.loop.uneven_axes, self.items)):
            raise _unfit("stacks or reads tensors whose shape differs from round to round")
        if len(self.items) == 1:
            return self.loop.stacked(self.items[0])
        return self.loop.stacked(torch.ops.aten.stack(self.items)).flatten(0, 1)

    def joined(self, dim: int) -> Tensor:
        item = torch.ops.aten.cat(self.items, dim) if self.items[1:] else self.items[0]
        if self.loop.uneven_axes(item) == [dim % item.ndim]:
            return self.loop.joined(item, dim % item.ndim)
        return _joined(EachRound(self.loop, [item]).stacked(), dim)


Part: TypeAlias = Tensor | EachRound  # A tensor has items along its first axis.


class Steps(Counted, list[Tensor]):
    """A list of tensors. It is a `list` only so that `torch.stack` and `torch.cat` take it."""

    def __init__(self, rounds: Rounds, parts: Iterable[Part]) -> None:
        self.rounds, self.parts = rounds, list(parts)
        first = self.parts[0]
        list.append(self, first if isinstance(first, Tensor) else first.items[0])

    @property
    def size(self) -> Any:
        sizes = (
            x.shape[0] if isinstance(x, Tensor) else x.loop.trips * len(x.items) for x in self.parts
        )
        return sum(sizes)

    @property
    def at(self) -> Callable[[Any], Tensor]:  # type: ignore[override]
        return self.stacked().__getitem__

    def stacked(self) -> Tensor:
        parts = [x if isinstance(x, Tensor) else x.stacked() for x in self.parts]
        return torch.cat(parts) if parts[1:] else parts[0]

    def joined(self, dim: int) -> Tensor:
        parts = [_joined(x, dim) if isinstance(x, Tensor) else x.joined(dim) for x in self.parts]
        return torch.cat(parts, dim)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.stacked()[index]
        if index == slice(None, None, -1):
            return Steps(self.rounds, [self.stacked().flip(0)])
        return Steps(self.rounds, [self.stacked()[index]])

    def __len__(self) -> int:
        return int(self.size)  # This fixes the size, and so is refused. `list` would say 1.

    def __add__(self, other: Any) -> Any:
        return Steps(self.rounds, [*self.parts, *parts_of(other)])

    def __radd__(self, other: Any) -> Any:
        return Steps(self.rounds, [*parts_of(other), *self.parts])

    def __iadd__(self, other: Any) -> Any:
        self.extend(other)
        return self

    def extend(self, other: Any) -> None:
        self.parts += parts_of(other)

    def append(self, item: Tensor) -> None:
        self.extend([item])

    def insert(self, index: Any, item: Tensor) -> None:
        self.parts = [*self[:index].parts, *parts_of([item]), *self[index:].parts]

    def pop(self, index: Any = -1) -> Tensor:
        item, rest = self[index], [] if index == -1 else self[index + 1 :]
        self.parts = (self[:index] + rest).parts
        return item

    def reverse(self) -> None:
        self.parts = self[::-1].parts

    def copy(self) -> Any:
        return Steps(self.rounds, self.parts)


def parts_of(items: Any) -> list[Part]:
    return list(items.parts) if isinstance(items, Steps) else [x[None] for x in tensors(items)]


def tensors(items: Iterable[Any]) -> list[Tensor]:
    found = list(items)
    if other := [x for x in found if not isinstance(x, Tensor)]:
        kind = "int" if isinstance(other[0], SymInt) else type(other[0]).__name__
        raise _unfit(f"collects a {kind} in a loop. Append one tensor to each list")
    return found


def size_of(items: Any) -> Any:
    return items.size if isinstance(items, Counted) else len(items)


def _joined(stacked: Tensor, dim: int) -> Tensor:
    dim %= stacked.ndim - 1
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def _unfit(what: str) -> Error:
    return Error(f"{user_code.current_line() or 'it'} {what}")
