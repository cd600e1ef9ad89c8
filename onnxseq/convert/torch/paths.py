"""Follows each assumption of a trace to its far side, where the module may do something else.

| On the far side                            | The file                                     |
|--------------------------------------------|----------------------------------------------|
| A second trace is the same program         | Takes every size                             |
| The module only gives the same results     | Takes sizes up to those that were compared   |
| The module gives other results             | Is refused                                   |
| The module raises, or it is too far to try | Refuses those sizes                          |

A second trace has assumptions of its own, which are followed in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxseq.analysis.axes import Axes, Group, resized
from onnxseq.analysis.cases import LONGEST_CHECKED, Case
from onnxseq.analysis.examples import LONGEST, Sizes, Slot
from onnxseq.convert.torch import formulas
from onnxseq.convert.torch.comparing import Recording
from onnxseq.convert.torch.formulas import Formula, Term, formula
from onnxseq.convert.torch.internals import Assumption
from onnxseq.convert.torch.limits import Limit, each_name, size_name
from onnxseq.convert.torch.programs import same_program
from onnxseq.convert.torch.trace import Trace
from onnxseq.errors import Error

_MOST_TRACES = 32  # Further far sides become limits.
_NEAREST = 8  # sizes that are tried, for a module that takes only multiples
_MOST_ELEMENTS = 2**24
_POINTS = 2048  # at which two programs' sizes are worked out
_PROBES = np.array(
    sorted({*range(LONGEST_CHECKED + 1), *(2**n + k for n in range(10, 25) for k in (-1, 0, 1))})
)

#: Traces at other sizes, and if told so for a batch whose longest sequence fills its axis.
Retrace = Callable[[Sizes, bool], Trace | None]


@dataclass(frozen=True)
class _Path:
    """How far one trace has been followed."""

    sizes: Sizes
    seen: frozenset[Term] = frozenset()
    held: tuple[Term, ...] = ()  # what has been true so far
    forks: tuple[Term, ...] = ()  # the part of that whose far side the file takes too
    is_full: bool = False  # whether the longest sequence is taken to fill its axis


@dataclass(frozen=True)
class _FarSide:
    slots: Group
    sizes: list[int]  # of those slots, nearest first


class Paths:
    def __init__(self, main: Trace, axes: Axes, recording: Recording, retrace: Retrace) -> None:
        self._main, self._axes, self._recording, self._retrace = main, axes, recording, retrace
        self._traces = 0
        self.limits: list[Limit] = []
        #: For a case that the model fails: the limit that mends it, or else the line to blame.
        self.remedies: dict[Case, Limit] = {}
        self.places: dict[Case, str | None] = {}
        #: Cases in which one of two linked axes is 1. An error is a right answer to them too.
        self.broadcasts: set[Case] = set()
        self._follow(main, _Path(axes.sizes))

    def _follow(self, trace: Trace, path: _Path) -> None:
        start = path
        for assumption in trace.assumptions:
            condition = assumption.condition
            if condition in path.seen:
                continue
            if not formulas.is_computable(condition):
                if assumption.origin == "module":
                    raise Error(
                        f"{assumption.place or 'it'} branches on a size in a way that a file "
                        "cannot check. Use the same operations for every size"
                    )
            elif assumption.origin == "module" or self._limits_growth(assumption, path):
                forks = (condition,) if self._cross(assumption, path) else ()
                path = replace(path, held=(*path.held, condition), forks=path.forks + forks)
            elif trace is self._main:
                self._try_small_sizes(assumption, path)
            path = replace(path, seen=path.seen | {condition})
        if trace.ties and not path.is_full:
            self._follow_full_batch(trace, replace(start, seen=path.seen, is_full=True))

    def _limits_growth(self, assumption: Assumption, path: _Path) -> bool:
        """Most of what PyTorch's operators ask is whether a size is 0 or 1, to work out strides."""
        sides = self._far_sides(assumption, path) if assumption.origin == "operator" else ()
        return any(side.sizes[0] > path.sizes[side.slots[0]] for side in sides)

    def _try_small_sizes(self, assumption: Assumption, path: _Path) -> None:
        """An operator means the same at every size, so only its translation can be at fault."""
        condition, slots = assumption.condition, self._slots(assumption.condition)
        limit = Limit(condition, place=assumption.place or "PyTorch")
        if isinstance(condition, Formula) and condition.operator == "Equal":
            for slot in slots if all(isinstance(x, str) for x in condition.operands) else ():
                if case := self._recording.add({**path.sizes, slot: 1}):
                    self.remedies[case] = limit
                    self.broadcasts.add(case)
        for side in self._far_sides(assumption, path) if assumption.origin == "operator" else ():
            if case := self._record(limit, path, side.slots, filter(None, side.sizes[:1])):
                self.remedies[case] = limit

    def _cross(self, assumption: Assumption, path: _Path) -> bool:
        """Whether the file takes the far side too."""
        limit = Limit(assumption.condition, path.forks, assumption.place or "PyTorch")
        sides = list(self._far_sides(assumption, path))
        reached = [(s, case) for s in sides if (case := self._compare(assumption, limit, path, s))]
        is_near = any(self._is_near(path, side.slots, side.sizes[0]) for side in sides)
        if assumption.is_implied and not (reached or (sides and not is_near)):
            return False  # An earlier check stops these sizes.
        if reached and not any(any(side.sizes) for side in sides):
            return False  # Only an empty input lies there, and that is compared.
        if is_near and not reached:
            limit = replace(limit, place=None)
        elif sides and self._traces < _MOST_TRACES and not assumption.is_per_sequence:
            side, case = max(reached, key=lambda pair: any(pair[0].sizes), default=(sides[0], None))
            size = self._recording.sizes[case][side.slots[0]] if case else side.sizes[0]
            far = _Path(
                resized(path.sizes, side.slots, size),
                path.seen | {assumption.opposite},
                (*path.held, assumption.opposite),
                (*path.forks, assumption.opposite),
                path.is_full,
            )
            trace = self._trace(far)
            is_same = trace is not None and self._is_same(trace, far, side)
            if not is_same and reached:
                self._stop_where_compared(limit.place, far, sides if trace else self._all_steps())
            if trace and (is_same or reached):
                self._follow(trace, far)
            if is_same or reached:
                return trace is not None
        self.limits.append(limit)
        return False

    def _compare(
        self, assumption: Assumption, limit: Limit, path: _Path, side: _FarSide
    ) -> Case | None:
        """Records the module on both sides of the edge. Returns the far case, if it takes one."""
        edge, start = side.sizes[0], path.sizes[side.slots[0]]
        if self._is_near(path, side.slots, inside := edge - 1 if edge > start else edge + 1):
            self._recording.add(resized(path.sizes, side.slots, inside))
        sizes = [*side.sizes[:_NEAREST], *({LONGEST_CHECKED} & {*side.sizes})]
        if case := self._record(limit, path, side.slots, sizes):
            self.places[case] = assumption.place
            if assumption.origin != "module" or not edge:
                self.remedies[case] = limit
        return case

    def _follow_full_batch(self, short: Trace, path: _Path) -> None:
        """`short` took the branches for a longest sequence that falls short of its axis."""
        trace = self._trace(path)
        if trace is None or not self._is_same(trace, path, _FarSide((), [1])):
            self._stop_where_compared(next(iter(short.branches), None), path, self._all_steps())
        if trace is not None:
            self._follow(trace, path)

    def _stop_where_compared(
        self, place: str | None, far: _Path, sides: Iterable[_FarSide]
    ) -> None:
        bounds: dict[str, int] = {}
        for side in sides:
            start = far.sizes[side.slots[0]]
            near = [n for n in side.sizes if self._is_near(far, side.slots, n)]
            most = max(near, default=start)
            if most > start and (case := self._recording.add(resized(far.sizes, side.slots, most))):
                self.places[case] = place
            if most < max(side.sizes):
                # An axis that grows alone gets further than with others.
                name = self._names(next(slot for slot in side.slots if slot[1] >= 0))[-1]
                bounds[name] = max(most, bounds.get(name, 0))
        for name, most in bounds.items():
            if not any(_bounds(fork, name, most) for fork in far.forks):
                self.limits.append(Limit(formula("LessOrEqual", name, most), far.forks, place))

    def _trace(self, path: _Path) -> Trace | None:
        self._traces += 1
        fits = _elements(path.sizes) <= _MOST_ELEMENTS
        return self._retrace(path.sizes, path.is_full) if fits else None

    def _is_same(self, trace: Trace, far: _Path, side: _FarSide) -> bool:
        """Compares the programs all over the region in which `trace` holds."""
        rng, points = np.random.default_rng(0), dict[Slot, Any](far.sizes)
        for group in self._axes.groups:
            usual, large = np.full(256, far.sizes[group[0]]), _PROBES[LONGEST_CHECKED:].repeat(8)
            choices = np.concatenate([_PROBES[1:], usual, large])
            points |= dict.fromkeys(group, rng.choice(choices, _POINTS))
        points |= dict.fromkeys(side.slots, np.resize([n for n in side.sizes if n], _POINTS))
        sizes = {name: np.resize(n, _POINTS) for name, n in self._named(points).items()}
        own = [a.condition for a in trace.assumptions if formulas.is_computable(a.condition)]
        inside = _all_hold([*far.held, *own], sizes) & np.ones(_POINTS, bool)
        sizes = {name: values[inside] for name, values in sizes.items()}
        if far.is_full:
            sizes |= {longest: sizes[axis] for longest, axis in trace.ties.items()}
        return bool(inside.any()) and same_program(self._main, trace, sizes)

    def _far_sides(self, assumption: Assumption, path: _Path) -> Iterator[_FarSide]:
        """The sizes that break it, going up and going down, along each axis and along them all."""
        condition, slots = assumption.condition, self._slots(assumption.condition)
        directions = [group for group in self._axes.groups if {*group} & {*slots}]
        if directions[1:]:
            directions.append(sum(directions, ()))
        elif assumption.origin == "module" and slots[1:]:  # It may compare two linked axes.
            directions += [(slot,) for slot in slots]
        if self._axes.steps[1:] and {*directions} & {*self._axes.steps}:
            directions.append(sum(self._axes.steps, ()))  # One may have to fit in another.
        numbers = [abs(int(x)) for x in formulas.parts(condition) if isinstance(x, int | float)]
        probes = np.union1d(_PROBES, [max(n + k, 0) for n in (1, *numbers) for k in (-1, 0, 1)])
        for direction in dict.fromkeys(directions):
            sizes = self._named({**path.sizes, **dict.fromkeys(direction, probes)})
            broken = probes[_all_hold([*path.held, formula("Not", condition)], sizes)]
            start = path.sizes[direction[0]]
            for found in (broken[broken >= start], broken[broken < start][::-1]):
                if found.size:
                    yield _FarSide(direction, found.tolist())

    def _all_steps(self) -> list[_FarSide]:
        return [_FarSide(group, _PROBES.tolist()) for group in self._axes.steps]

    def _record(self, limit: Limit, path: _Path, slots: Group, sizes: Iterable[int]) -> Case | None:
        near = (resized(path.sizes, slots, n) for n in sizes if self._is_near(path, slots, n))
        cases = (self._recording.add(sizes, wanted=limit.refuses) for sizes in near)
        return next(filter(None, cases), None)

    def _is_near(self, path: _Path, slots: Group, size: int) -> bool:
        """Whether the module is run at this size."""
        sizes, usual = resized(path.sizes, slots, size), self._axes.sizes
        is_short = all(n <= max(LONGEST_CHECKED, usual[slot]) for slot, n in sizes.items())
        return is_short and _elements(sizes) <= max(_MOST_ELEMENTS // 16, 2 * _elements(usual))

    def _slots(self, condition: Term) -> list[Slot]:
        names = formulas.names_in(condition)
        return [slot for slot in self._axes.sizes if names.intersection(self._names(slot))]

    def _names(self, slot: Slot) -> list[str]:
        """The sizes of the file's inputs that change with it."""
        port, axis = self._axes.example.ports[slot[0]], slot[1]
        if axis == LONGEST:
            return [each_name(port.name)]
        if not port.ragged or axis > 1:
            return [size_name(port.name, axis - port.ragged)]
        own = each_name(port.lengths) if axis else size_name(port.lengths, 0)
        return [size_name(port.name, 0), own]

    def _named(self, sizes: dict[Slot, Any]) -> dict[str, Any]:
        """Those sizes, for a batch without padding."""
        named = {self._names(slot)[-1]: size for slot, size in sizes.items()}
        for i, port in enumerate(self._axes.example.ports):
            if port.ragged:
                named[size_name(port.name, 0)] = sizes[i, 0] * sizes[i, 1]
        return named


def _all_hold(conditions: Sequence[Term], sizes: dict[str, Any]) -> np.ndarray:
    found = np.array(True)
    for condition in conditions:
        found = found & formulas.evaluate(condition, sizes).astype(bool)
    return found


def _bounds(condition: Term, name: str, most: int) -> bool:
    """Whether it keeps that size to `most` already."""
    if not isinstance(condition, Formula):
        return False
    first, last = condition.operands[0], condition.operands[-1]
    is_upper = condition.operator in ("Less", "LessOrEqual", "Equal") and first == name
    return is_upper and isinstance(last, int | float) and last <= most


def _elements(sizes: Sizes) -> float:
    """Of the largest input."""
    shapes = ([n for (i, axis), n in sizes.items() if i == k and axis >= 0] for k, _ in sizes)
    return max((float(np.prod(shape, dtype=float)) for shape in shapes), default=1)
