"""Finds which axes of the inputs may vary, and which must vary together, by running the module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, count, islice
from typing import Any

import numpy as np

from onnxseq.convert.torch.arguments import Input, Value
from onnxseq.convert.torch.samples import LONGEST, Sampler, Sizes, Slot, Style

Run = Callable[[Sequence[Value]], Any]
Group = tuple[Slot, ...]
_MOST_SUBSETS = 300


@dataclass(frozen=True)
class Axes:
    sampler: Sampler
    groups: list[Group]  # of axes that always have one size
    batch: Group
    sizes: Sizes  # at which the module runs: a different one for each group, and none under 2

    def sample(self, sizes: Sizes, style: Style = "full", seed: int = 0) -> list[Value]:
        steps = [slot for group in self.groups if group != self.batch for slot in group]
        return self.sampler.sample(sizes, style, self.batch, steps, seed)

    def symbols(self) -> dict[Slot, str]:
        """A name for each axis that varies."""
        others = [g for g in self.groups if g != self.batch and not only_lengths(g)]
        names = dict.fromkeys(self.batch, "batch")
        for group in others:
            index, axis = next(slot for slot in group if slot[1] != LONGEST)
            name = f"{self.sampler.inputs[index].name}_steps" if others[1:] else "steps"
            names |= dict.fromkeys(group, f"{name}{axis}" if name in names.values() else name)
        return names


def only_lengths(group: Group) -> bool:
    return all(axis == LONGEST for _, axis in group)


def resized(sizes: Sizes, slots: Sequence[Slot], size: int) -> Sizes:
    return {**sizes, **dict.fromkeys(slots, size)}


def find_axes(run: Run, inputs: Sequence[Input]) -> Axes:
    search = _Search(run, Sampler(inputs))
    if not search.works(search.sizes):
        search = _Search(run, Sampler(inputs, verbatim=True))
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
    return Axes(search.sampler, groups, search.batch(groups), search.sizes)


def lists_of_fixed_size(run: Run, axes: Axes) -> list[str]:
    """The inputs that look like ragged batches and are tables, such as [h, c]."""
    search, names = _Search(run, axes.sampler), []
    for i, given in enumerate(axes.sampler.inputs):
        if given.form in ("list", "lists"):
            group = next((group for group in axes.groups if (i, 0) in group), ())
            alike = len({entry.shape for entry in given.example}) == 1
            if not group or (alike and not search.works(resized(axes.sizes, group, 1))):
                names.append(given.name)
    return names


class _Search:
    def __init__(self, run: Run, sampler: Sampler) -> None:
        self.run, self.sampler = run, sampler
        self.sizes: Sizes = sampler.sizes
        self.groups: list[Group] = []

    def works(self, sizes: Sizes) -> bool:
        values = self.sampler.sample(sizes)
        try:
            self.run(values)
        except Exception:
            return False
        return True

    def move(self, slots: Sequence[Slot], size: int) -> Group:
        """Gives as many of `slots` as the module allows a new size. A size of 1 hides links."""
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
        inputs, arrays = self.sampler.inputs, self.sampler.arrays
        for group in groups:
            for i, axis in group:
                counts = (i, LONGEST) in self.sizes and arrays[i].ndim == 1
                if axis == 0 and (inputs[i].ragged or counts):
                    return group
        scores = {group: self._independence(group) for group in groups}
        return max((group for group in groups if scores[group]), key=scores.__getitem__, default=())

    def _has_list(self, slots: Group) -> bool:
        return any(axis == 0 and self.sampler.inputs[i].ragged for i, axis in slots)

    def _independence(self, group: Group) -> float:
        """The share of results that only rotate when the inputs are rotated along `group`."""
        values: list[Any] = self.sampler.sample(self.sizes)
        rotated, size = list(values), self.sizes[group[0]]
        for i, axis in group:
            if axis == LONGEST or self.sampler.inputs[i].ragged:
                return 0
            rotated[i] = rotated[i].roll(1, axis)
        try:
            pairs = list(zip(_arrays(self.run(values)), _arrays(self.run(rotated)), strict=True))
        except Exception:
            return 0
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


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, np.ndarray):
        yield result
    elif isinstance(result, list):
        for entry in result:
            yield from _arrays(entry)
