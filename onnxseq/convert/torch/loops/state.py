"""What a loop's round changes in the variables around it, and how that is carried to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import SymInt, Tensor

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.loops.markers import Markers
from onnxseq.convert.torch.loops.sequences import (
    Counted,
    EachRound,
    Part,
    Steps,
    parts_of,
    size_of,
    tensors,
)
from onnxseq.convert.torch.loops.variables import Path
from onnxseq.errors import Error


@dataclass(frozen=True)
class Change:
    """The same in every round. No `Loop` can make an "other" one."""

    kind: Literal["tensor", "in place", "number", "list", "other"]
    growth: tuple[int, ...] = ()  # of a tensor's sizes, of a number, or of a list's length


class Snapshot:
    def __init__(self, values: Mapping[Path, Any]) -> None:
        self.values = values
        self.edits = {p: internals.edits(x) for p, x in values.items() if isinstance(x, Tensor)}
        self.sizes = {p: sizes for p, x in values.items() if (sizes := _sizes(x)) is not None}

    def changes_until(self, later: Snapshot) -> dict[Path, Change]:
        found: dict[Path, Change] = {}
        for path in {**self.values, **later.values}:
            is_within = any(path[:end] in found for end in range(2, len(path)))
            if not is_within and (change := self._change(path, later)):
                found[path] = change
        return found

    def _change(self, path: Path, later: Snapshot) -> Change | None:
        if path not in self.values or path not in later.values:
            return Change("other")
        old, new = self.values[path], later.values[path]
        if (kind := _kind(old)) != _kind(new):
            return Change("other")
        if kind == "other":
            is_scalar = isinstance(old, float | str)
            holds_others = isinstance(old, dict) or hasattr(old, "__dict__")
            is_same = old is new or (old == new if is_scalar else holds_others)
            return None if is_same and type(old) is type(new) else Change("other")
        before, after = self.sizes[path], later.sizes[path]
        growth: Any = tuple(internals.fixed(b - a) for a, b in zip(before, after, strict=False))
        if len(before) != len(after) or None in growth:
            return Change("other")
        if kind == "tensor":
            if old is new:
                is_same = self.edits[path] == later.edits[path]
                return None if is_same else Change("in place", growth)
            return Change("tensor", growth) if old.dtype == new.dtype else Change("other")
        if not any(growth):
            is_replaced = isinstance(old, Counted) and old is not new
            return Change("other") if is_replaced else None
        return Change(kind if kind == "number" or growth[0] > 0 else "other", growth)


def _kind(value: Any) -> Literal["tensor", "number", "list", "other"]:
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, list | tuple | Growing):
        return "list"
    return "number" if type(value) is int or isinstance(value, SymInt) else "other"


def _sizes(value: Any) -> tuple[Any, ...] | None:
    if (kind := _kind(value)) == "list":
        return (value.size if isinstance(value, Growing) else size_of(value),)
    return tuple(value.shape) if kind == "tensor" else (value,) if kind == "number" else None


class Carrying:
    """Puts markers in the place of all that changes, for one round that stands for all."""

    def __init__(self, loop: Markers, unfit: Callable[[], Exception]) -> None:
        self.loop, self.unfit = loop, unfit
        self._entered: dict[Path, tuple[Any, Change, Any]] = {}  # with the sizes after the loop
        #: For each carried tensor: what a round leaves, from the variables, and its last shape.
        self._slots: list[tuple[Callable[[Mapping[Path, Any]], Tensor], list[Any]]] = []

    def enter(self, values: Mapping[Path, Any], changes: Mapping[Path, Change]) -> dict[Path, Any]:
        """The variables' values at the start of a round."""
        found: dict[Path, Any] = {}
        for path, change in changes.items():
            old: Any = values.get(path)
            if _kind(old) != change.kind.replace("in place", "tensor"):
                continue  # The same line also runs with other variables.
            sizes, growth = _sizes(old) or (), change.growth
            growth = growth if len(growth) == len(sizes) else (0,) * len(sizes)
            now, last = (
                [n + step * rounds if step else n for n, step in zip(sizes, growth, strict=True)]
                for rounds in (self.loop.counter, self.loop.trips)
            )
            self._entered[path] = old, change, last
            if change.kind == "number":
                found[path] = now[0]
            elif change.kind == "list":
                found[path] = Growing(self, path, old, now[0])
            else:
                carried = self.carry(old, now, last, lambda later, path=path: later[path])
                found[path] = old.copy_(carried) if change.kind == "in place" else carried
        return found

    def carry(self, initial: Any, now: Any, last: Any, left: Callable[..., Tensor]) -> Tensor:
        self._slots.append((left, last))
        return self.loop.carried(initial, now)

    def leave(self, values: Mapping[Path, Any], as_steps: Callable[..., Steps]) -> dict[Path, Any]:
        """Their values after the loop, from those at the end of a round."""
        left = [leaves(values) for leaves, _ in self._slots]  # Lists may add slots as it goes.
        finals = iter(self.loop.end(left, [shape for _, shape in self._slots]))
        found = {}
        for path, (old, change, last) in self._entered.items():
            if change.kind == "number":
                found[path] = last[0]
            elif change.kind == "list":
                found[path] = as_steps(values[path].parts())
            else:
                found[path] = old.copy_(next(finals)) if change.kind == "in place" else next(finals)
        return found


@dataclass
class Growing:
    """A list that gains items in every round. A round may read its last few, and no others."""

    carrying: Carrying
    path: Path
    before: Any  # the loop
    size_so_far: Any
    front: list[Any] = field(default_factory=list)
    back: list[Any] = field(default_factory=list)
    recalled: dict[int, Tensor] = field(default_factory=dict)  # from earlier rounds

    @property
    def size(self) -> Any:
        return self.size_so_far + len(self.front) + len(self.back)

    def parts(self) -> list[Part]:
        loop = self.carrying.loop
        front = [EachRound(loop, tensors(self.front[::-1])).stacked().flip(0)] if self.front else []
        back = [EachRound(loop, tensors(self.back))] if self.back else []
        return [*front, *parts_of(self.before), *back]

    def append(self, item: Any) -> None:
        self.back = [*self.back, item]

    def extend(self, items: Iterable[Any]) -> None:
        self.back = [*self.back, *items]

    def insert(self, index: Any, item: Any) -> None:
        if not internals.same_size(index, 0):
            raise _only_the_end()
        self.front = [item, *self.front]

    def __iadd__(self, items: Iterable[Any]) -> Growing:
        self.extend(items)
        return self

    def __add__(self, items: Iterable[Any]) -> Growing:
        return replace(self, back=[*self.back, *items])

    def __radd__(self, items: Iterable[Any]) -> Growing:
        return replace(self, front=[*items, *self.front])

    def __bool__(self) -> bool:
        return bool(self.size > 0)

    def __iter__(self) -> Iterator[Any]:
        raise _only_the_end()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, SymInt):
            index = internals.fixed(index - self.size)
        if not isinstance(index, int) or index >= 0:
            raise _only_the_end()
        if -index <= len(self.back):
            return self.back[index]
        index += len(self.back)
        if index not in self.recalled:
            if size_of(self.before) < -index:
                raise self.carrying.unfit()
            first = self.before[index]
            self.recalled[index] = self.carrying.carry(
                first, first.shape, first.shape, lambda later: later[self.path][index]
            )
        return self.recalled[index]


def _only_the_end() -> Error:
    return Error(
        f"{user_code.current_line() or 'it'} uses a list in the loop that fills it, of which only "
        "the last few items can be read. Keep them in one tensor, with torch.cat"
    )
