"""Finds which axes of the inputs may vary, and which must vary together, by running a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, count, islice
from typing import Any

import numpy as np

from onnxseq.analysis.examples import LONGEST, Example, Sizes, Slot, Style
from onnxseq.analysis.roles import Role
from onnxseq.model.signature import Port
from onnxseq.runtime.feeds import Feeds

Run = Callable[[Feeds], Any]  # gives arrays in lists, or raises
Group = tuple[Slot, ...]
_MOST_SUBSETS = 300


@dataclass(frozen=True)
class Axes:
    example: Example
    groups: list[Group]  # of axes that always have one size
    batch: Group
    sizes: Sizes  # at which the model runs: a different one for each group, and none under 2

    @property
    def steps(self) -> list[Group]:
        return [group for group in self.groups if group != self.batch and not _only_lengths(group)]

    def sample(self, sizes: Sizes, style: Style = "full", seed: int = 0) -> Feeds:
        if self.steps and sizes != self.sizes:
            # Lengths that were short of their axis in the example are tied to none.
            for group in filter(_only_lengths, self.groups):
                sizes = resized(sizes, group, min(sizes[steps[0]] for steps in self.steps))
        padded = [slot for group in self.groups if group != self.batch for slot in group]
        return self.example.resized(sizes, style, self.batch, padded, seed)

    def symbols(self) -> dict[Slot, str]:
        """A name for each axis that varies."""
        names = dict.fromkeys(self.batch, "batch")
        for group in self.steps:
            index, axis = next(slot for slot in group if slot[1] != LONGEST)
            name = f"{self.example.ports[index].name}_steps" if self.steps[1:] else "steps"
            names |= dict.fromkeys(group, f"{name}{axis}" if name in names.values() else name)
        return names

    def markers(self) -> list[Role]:
        """The roles of the inputs that mark the padding, and have only a batch and steps."""
        symbols, found = self.symbols(), []
        for i, role in enumerate(self.example.roles):
            sizes = self.example.feeds[role.port.name].shape
            shape = tuple(symbols.get((i, axis), size) for axis, size in enumerate(sizes))
            grid = [size for size in shape if size != 1]
            if role.padding is not None and "batch" in grid and len(grid) == 2 and shape[0] != 1:
                port = replace(role.port, shape=shape)
                found.append(replace(role, port=port, batch_axis=shape.index("batch")))
        return found


def _only_lengths(group: Group) -> bool:
    return all(axis == LONGEST for _, axis in group)


def resized(sizes: Sizes, slots: Sequence[Slot], size: int) -> Sizes:
    return {**sizes, **dict.fromkeys(slots, size)}


def find_axes(run: Run, ports: Sequence[Port], feeds: Feeds) -> Axes:
    search = _Search(run, Example(ports, feeds))
    if not search.works(search.sizes):
        search = _Search(run, Example(ports, feeds, verbatim=True))
    example, sets = dict(search.sizes), []
    # Largest first, so that lengths find room to grow.
    for size in sorted(set(example.values()), reverse=True):
        slots = [slot for slot in example if example[slot] == size]
        while moved := search.move(slots, size):
            slots = [slot for slot in slots if slot not in moved]
            sets.append((moved, size))
    for moved, size in sets:
        search.split(moved, size)
    groups = sorted(search.groups)
    return Axes(search.example, groups, search.batch(groups), search.sizes)


class _Search:
    def __init__(self, run: Run, example: Example) -> None:
        self.run, self.example = run, example
        self.sizes: Sizes = example.sizes
        self.groups: list[Group] = []

    def works(self, sizes: Sizes) -> bool:
        feeds = self.example.resized(sizes)
        try:
            self.run(feeds)
        except Exception:
            return False
        return True

    def move(self, slots: Sequence[Slot], size: int) -> Group:
        """Gives as many of `slots` as the model allows a new size. A size of 1 hides links."""
        for target in self._targets(size):
            for subset in _subsets(slots, range(len(slots), 0, -1)):
                # A stride lets a fixed number of features be off by one, but not by half.
                far = (resized(self.sizes, subset, n) for n in (2 * target, max(size // 2, 1)))
                sizes = resized(self.sizes, subset, target)
                if self.works(sizes) and (size < 4 or any(map(self.works, far))):
                    self.sizes = sizes
                    return subset
        return ()

    def split(self, slots: Group, former: int) -> None:
        """Two sets of axes are unrelated if either may be the longer."""
        size = self.sizes[slots[0]]
        other = former if former > 1 else size + 1
        for part in _subsets(slots, range(1, len(slots) // 2 + 1)):
            rest = tuple(slot for slot in slots if slot not in part)
            # `zip` cuts the longer list short, and so hides that two lists belong together.
            if not rest or (self._has_list(part) and self._has_list(rest)):
                continue
            if all(self.works(resized(self.sizes, s, other)) for s in (part, rest)):
                options = (resized(self.sizes, part, target) for target in self._targets(size))
                self.sizes = next(filter(self.works, options), self.sizes)
                self.split(part, former)
                self.split(rest, former)
                return
        self.groups.append(tuple(sorted(slots)))

    def batch(self, groups: Sequence[Group]) -> Group:
        ports, feeds = self.example.ports, self.example.feeds
        for group in groups:
            for i, axis in group:
                counts = (i, LONGEST) in self.sizes and feeds[ports[i].name].ndim == 1
                if axis == 0 and (ports[i].ragged or counts):
                    return group
        scores = {group: self._independence(group) for group in groups}
        return max((group for group in groups if scores[group]), key=scores.__getitem__, default=())

    def _has_list(self, slots: Group) -> bool:
        return any(axis == 0 and self.example.ports[i].ragged for i, axis in slots)

    def _independence(self, group: Group) -> float:
        """The share of results that only rotate when the inputs are rotated along `group`."""
        feeds = self.example.resized(self.sizes)
        rotated, size = dict(feeds), self.sizes[group[0]]
        for i, axis in group:
            if axis == LONGEST or (port := self.example.ports[i]).ragged:
                return 0
            rotated[port.name] = np.roll(rotated[port.name], 1, axis)
        try:
            before, after = self.run(feeds), self.run(rotated)
            if _has_rotated_sequences(before, after, size):
                return 1
            pairs = list(zip(_arrays(before), _arrays(after), strict=True))
        except Exception:
            return 0
        is_padded = any(role.padding is not None for role in self.example.roles)
        if pairs and is_padded and self.groups[1:] and not any(a.ndim for a, _ in pairs):  # a loss
            return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in pairs)
        verdicts = [
            any(np.allclose(np.roll(a, 1, axis), b, 1e-4, 1e-4, equal_nan=True) for axis in axes)
            for a, b in pairs
            if a.shape == b.shape and (axes := [k for k, n in enumerate(a.shape) if n == size])
        ]
        return sum(verdicts) / max(len(verdicts), 1)

    def _targets(self, size: int) -> list[int]:
        """A little more; a multiple, for strides; and less, for a table of positions."""
        taken = set(self.sizes.values())
        larger = next(n for n in count(max(size + 1, 5)) if n not in taken)
        multiple = next(n for n in count(2 * size, size) if n not in taken and n > 2)
        smaller = islice((n for n in range(size - 1, 1, -1) if n not in taken), 1)
        return list(dict.fromkeys([larger, multiple, *smaller]))


def _subsets(slots: Sequence[Slot], counts: range) -> Iterator[Group]:
    """The subsets of these sizes. Where there are too many, the likely ones follow the first."""
    every = chain.from_iterable(combinations(slots, n) for n in counts)
    yield from islice(every, _MOST_SUBSETS)
    if next(every, None):
        for first in range(2):
            for other in range(4):
                if subset := tuple(s for s in slots if s[1] == (other if s[0] else first)):
                    yield subset


def _has_rotated_sequences(before: Any, after: Any, count: int) -> bool:
    """Whether a result is a list of `count` sequences of tags or tokens, now one place further."""
    if not isinstance(before, list) or not all(isinstance(x, list | np.ndarray) for x in before):
        return False
    if len(before) == count and all(map(np.array_equal, [before[-1], *before], after)):
        return True
    return any(_has_rotated_sequences(*pair, count) for pair in zip(before, after, strict=False))


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, np.ndarray):
        yield result
    elif isinstance(result, list):
        for entry in result:
            yield from _arrays(entry)
