"""Traces a loop whose count is symbolic, by running one round that stands for all.

1. The first time that a trace reaches the loop, a round runs as plain Python, to see which
   variables it changes. The trace then starts again.
2. Those variables are replaced with markers, and a round runs with a symbolic counter. If it makes
   the same changes, every round does, and the variables get the loop's results.
3. If not, as where a state starts as None, one more round is peeled off to run before the loop,
   and it is back to 1.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.loops.markers import DOMAIN, Markers
from onnxseq.convert.torch.loops.sequences import Counted, EachRound, Steps, parts_of
from onnxseq.convert.torch.loops.state import Carrying, Change, Growing, Snapshot
from onnxseq.convert.torch.loops.variables import Path, Variables, spelled
from onnxseq.errors import Error

_MOST_PEELED = 3
_JOINS = (torch.cat, torch.concat, torch.concatenate)
_MAKES = (torch.tensor, torch.as_tensor)
_CUTS = {
    getattr(owner, name): name for owner in (torch, Tensor) for name in ("unbind", "split", "chunk")
}


@dataclass
class Plan:
    """What is known of a loop in the module's code. It outlasts a trace."""

    line: str
    peeled: int = 0
    changes: dict[Path, Change] | None = None


@dataclass(eq=False)
class _Open:
    markers: Markers
    plan: Plan
    made: list[Tensor] = field(default_factory=list)  # kept, so that their ids stay theirs


class Revised(Exception):
    """A plan has changed, so the trace must start again."""


class Loops(TorchFunctionMode):
    """The loops of one trace."""

    def __init__(self, plans: dict[Hashable, Plan]) -> None:
        super().__init__()
        self._plans = plans
        self.is_revised = False  # kept, since the module may swallow the exception
        self.lines: list[str] = []
        self.least: list[tuple[Any, Plan]] = []  # counts that must cover the peeled rounds
        self._open: list[_Open] = []
        self._unfinished: list[Plan] = []
        self._made_in: dict[int, _Open] = {}
        self._joins = 0

    def rounds(self, count: Any, at: Callable[[Any], Any], frame: Any = None) -> Iterator[Any]:
        """`frame` is the one that loops, if that is not the caller."""
        if (known := internals.fixed(count)) is not None:
            yield from map(at, range(known))
            return
        frame = frame or sys._getframe(1)
        variables, plan = Variables(frame, torch.nn.Module), self._plan(frame)
        self._unfinished.append(plan)
        yield from map(at, range(plan.peeled))
        self._adopt_lists(variables)
        if plan.changes is None:
            before, joins = Snapshot(variables.read()), self._joins
            yield at(plan.peeled)
            changes = before.changes_until(Snapshot(variables.read()))
            # Without a cat, a tensor that grows has been broadcast, and that happens once.
            grown = [p for p, c in changes.items() if c.kind == "tensor" and any(c.growth)]
            raise self._revise(plan, changes, grown if joins == self._joins else [])

        loop = _Open(Markers(len(self.lines), count, plan.peeled), plan)
        self.lines.append(plan.line)
        self.least += [(count, plan)] if plan.peeled else []
        self._open.append(loop)
        carrying = Carrying(loop.markers, lambda: self._peel(plan, "reads a list that it fills"))
        entered = carrying.enter(variables.read(), plan.changes)
        variables.write(entered)
        before = Snapshot(variables.read())
        yield at(plan.peeled + loop.markers.counter)
        after = Snapshot(variables.read())
        changes = before.changes_until(after)
        unfit = [p for p, x in entered.items() if not _fits(x, after.values.get(p))]
        unfit += [p for p in entered if not _grows_as(changes.get(p), plan.changes[p])]
        if unfit or changes.keys() - entered.keys():
            raise self._revise(plan, {p: c for p, c in changes.items() if p not in entered}, unfit)
        self._open.remove(loop)
        self._unfinished.remove(plan)
        variables.write(carrying.leave(after.values, lambda parts: Steps(self.rounds, parts)))

    def finish(self, returned: Any) -> None:
        """Raises unless every loop ran to its end, and the result has no item for each round."""
        if self.is_revised:
            raise Revised
        if self._unfinished:
            raise Error(
                f"{self._unfinished[-1].line} is left before its end, which a Loop cannot follow. "
                "Use a slice, or torch.where to hold the state"
            )
        leaves = internals.tree_leaves(returned)
        if any(isinstance(x, Counted) or self._ended_loop_of(x) for x in leaves):
            raise Error(
                f"it returns a list with an item for each step{self._source()}. "
                "Call torch.stack on it first"
            )

    def _source(self) -> str:
        return f", from {self.lines[-1]}" if self.lines else ""

    def scan(self, combine: Any, init: Any, xs: Any) -> Any:
        """PyTorch's `scan` on flat lists, as the loop that it stands for."""
        carry, count = list(init), len(init)

        def steps() -> Iterator[Any]:
            for t in self.rounds(xs[0].shape[0], lambda t: t):
                results = combine(*carry, *(x[t] for x in xs))
                carry[:] = results[:count]
                yield [None if y is None else y.clone() for y in results[count:]]

        columns = zip(*list(steps()), strict=True)
        return [*carry, *(None if ys[0] is None else torch.stack(ys) for ys in columns)]

    def refuse_branch(self, condition: Any) -> None:
        """Raises if `condition` is on the counter of a loop, as `t == 0` is."""
        for loop in reversed(self._open):
            if internals.symbol_of(loop.markers.counter) in condition.free_symbols:
                place = user_code.current_line()
                raise self._peel(loop.plan, f"takes another path in some rounds, at {place}")

    def counted(self, items: Any) -> Counted | None:
        """The stand-in for something to iterate over, if its length is symbolic."""
        if isinstance(items, Counted):
            return items
        if isinstance(items, Tensor) and items.ndim and isinstance(items.shape[0], SymInt):
            return Counted(self.rounds, items.shape[0], items.__getitem__)
        if type(items) not in (list, tuple) or not any(map(self._ended_loop_of, items)):
            return None
        # A comprehension has made it, of the items of one round.
        parts: list[Any] = []
        for loop, group in itertools.groupby(items, self._ended_loop_of):
            own = list(group)
            parts += [EachRound(loop.markers, own)] if loop else parts_of(own)
        return Steps(self.rounds, parts)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._joins += func in _JOINS
        result = self._instead(func, *args, **kwargs or {}) if args else None
        # What is made of one round's tensors belongs to that round, unless it gathers them all.
        gathers = result is not None or (kwargs or {}).get("domain") == DOMAIN
        if result is None:
            result = func(*args, **kwargs or {})
        if self.lines:
            given = () if gathers else internals.tree_leaves((args, kwargs))
            ended = filter(None, map(self._ended_loop_of, given))
            if loop := next(ended, self._open[-1] if self._open else None):
                made = [x for x in internals.tree_leaves(result) if isinstance(x, Tensor)]
                made = [x for x in made if not any(x is argument for argument in args)]
                loop.made += made
                self._made_in |= dict.fromkeys(map(id, made), loop)
        return result

    def _instead(self, func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func in _CUTS:
            return self._cut(_CUTS[func], x, *args, **kwargs)
        is_gathered = func in (torch.stack, *_JOINS, *_MAKES) and isinstance(x, list | tuple)
        steps = self.counted(x) if is_gathered else x
        if not isinstance(steps, Steps):
            return None
        if func in _MAKES:
            return steps.stacked().to(kwargs.get("dtype"))
        dim = args[0] if args else kwargs.get("dim", kwargs.get("axis", 0))
        if func is torch.stack:
            return steps.stacked().movedim(0, dim).contiguous()
        if func in _JOINS:
            return steps.joined(dim)
        raise Error(
            f"{user_code.current_line() or 'it'} takes a list with an item for each round of a "
            "loop. Call torch.stack or torch.cat on it first"
        )

    def _cut(self, how: str, x: Tensor, *args: Any, **kwargs: Any) -> Counted | None:
        given = [*args, *(value for name, value in kwargs.items() if name != "dim")]
        size, *rest = [None, *given] if how == "unbind" else given
        dim = kwargs.get("dim", rest[0] if rest else 0) % x.ndim
        if not isinstance(total := x.shape[dim], SymInt):
            return None
        if how == "unbind":
            return Steps(self.rounds, [x.movedim(dim, 0)])
        if not isinstance(size, int | SymInt):
            return None
        if internals.same_size(size, total if how == "chunk" else 1):
            return Steps(self.rounds, [x.movedim(dim, 0).unsqueeze(dim + 1)])
        if how == "chunk" or not isinstance(size, int):
            return None
        lead = (slice(None),) * dim
        count = (total + size - 1) // size
        return Counted(self.rounds, count, lambda i: x[*lead, i * size : (i + 1) * size])

    def _ended_loop_of(self, x: Any) -> _Open | None:
        loop = self._made_in.get(id(x))
        return loop if loop and loop.markers.has_ended else None

    def _adopt_lists(self, variables: Variables) -> None:
        """So that this loop can index what a comprehension has made."""
        lists = ((p, x) for p, x in variables.read().items() if type(x) is list)
        variables.write({p: steps for p, x in lists if (steps := self.counted(x)) is not None})

    def _plan(self, frame: Any) -> Plan:
        line = user_code.current_line() or "a loop"
        return self._plans.setdefault((frame.f_code, frame.f_lasti, line), Plan(line))

    def _revise(self, plan: Plan, changes: dict[Path, Change], unfit: list[Path]) -> Exception:
        known = plan.changes or {}
        unfit += [p for p, change in changes.items() if change.kind == "other" or p in known]
        if unfit:
            return self._peel(plan, f"changes `{spelled(unfit[0])}` in another way in each round")
        plan.changes, self.is_revised = known | changes, True
        return Revised()

    def _peel(self, plan: Plan, why: str) -> Exception:
        if plan.peeled == _MOST_PEELED:
            return Error(
                f"{plan.line} {why}, so its rounds are not one graph. Keep what changes in tensors "
                "of one shape and type, and use torch.where in place of a branch"
            )
        plan.peeled, plan.changes, self.is_revised = plan.peeled + 1, None, True
        return Revised()


def _fits(entered: Any, left: Any) -> bool:
    return not isinstance(entered, Growing) or (
        isinstance(left, Growing) and left.recalled is entered.recalled
    )


def _grows_as(change: Change | None, planned: Change) -> bool:
    if change is None or not any(change.growth):
        is_alike = change is None or change.kind == planned.kind or planned.kind == "tensor"
        return is_alike and not any(planned.growth) and change != Change("other")
    return change == planned
