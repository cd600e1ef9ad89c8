"""Greedy decoding: `unique_consecutive`, and the loops over rows and tokens that go with it.

Such a loop runs once. Its variable is all the rows end to end, as in a list of sequences, and what
changes a row's length gives a new list.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals, loop_syntax, user_code
from onnxseq.convert.torch.each_length import EachLength
from onnxseq.convert.torch.loop_syntax import Place
from onnxseq.convert.torch.loops.sequences import Range
from onnxseq.convert.torch.packed import Sequences, placeholder

_SELECTS = (torch.masked_select, Tensor.masked_select)


class CollapsingPlaces(TorchFunctionMode):
    """Notes the lines that are running whenever a module calls `unique_consecutive`."""

    def __init__(self) -> None:
        super().__init__()
        self.places: set[Place] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_collapse(func):
            self.places.update(loop_syntax.running_places())
        return func(*args, **kwargs or {})

    @contextmanager
    def zipping_strictly(self, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
        """`zip(rows, lengths)` would hide that the two have one size."""

        def zip_rows(*items: Any, strict: bool = False) -> Any:
            return zip(*items, strict=strict or loop_syntax.starts_loop_around(self.places))

        with _shadowing(namespaces if self.places else (), "zip", zip_rows):
            yield


@contextmanager
def _shadowing(namespaces: Iterable[dict[str, Any]], builtin: str, value: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace in (own for own in namespaces if builtin not in own):
            stack.enter_context(internals.replaced(namespace, builtin, value))
        yield


def _is_collapse(func: Any) -> bool:
    return getattr(func, "__name__", "") == "unique_consecutive"


class _EachRow:
    """The index of a loop over the batch."""


def _filter(compare: Callable[[Any, Any], Tensor]) -> Any:
    def narrow(self: _EachToken, other: Any) -> bool:
        self.lengths = self.select(self.lengths, compare(self.lengths, other))
        return True

    return narrow


class _EachToken(EachLength):
    """The variable of `[t for t in tokens if t != blank]`. A test drops the tokens that fail it."""

    def __init__(self, tokens: Tensor, select: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(tokens)
        self.select = select

    __ne__, __lt__, __le__ = map(_filter, (operator.ne, operator.lt, operator.le))
    __gt__, __ge__ = map(_filter, (operator.gt, operator.ge))


class Collapsing(TorchFunctionMode):
    def __init__(self, sequences: Sequences, places: Collection[Place], loops: list[str]) -> None:
        """`loops` gets the lines that take a batch apart."""
        super().__init__()
        self.sequences, self.places, self.loops = sequences, places, loops
        self._token_counts: list[Any] = []
        self._full: dict[str, Tensor] = {}  # lengths, by the padded shape
        self._cuts: list[tuple[Tensor, Tensor, Tensor]] = []  # lengths, stops, and the new lengths

    @contextmanager
    def standing_in(self, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.places:
                for owner, once in (Tensor, self._entry), (Range, self._index):
                    iterate = _iterating(owner.__iter__, once)
                    stack.enter_context(internals.replaced(owner, "__iter__", iterate))
                for own in namespaces:
                    for builtin, for_rows in (zip, zip), (enumerate, self._enumerate):
                        if (usual := own.get(name := builtin.__name__)) == builtin:
                            either = self._either(for_rows, usual)
                            stack.enter_context(internals.replaced(own, name, either))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_collapse(func):
            return self._collapse(*args, **kwargs or {})
        if func in _SELECTS:
            return self._masked_select(*args, **kwargs or {})
        if func is Tensor.__getitem__:
            return self._item(*args)
        return func(*args, **kwargs or {})

    def _lengths_of(self, x: Tensor) -> Tensor | None:
        """If `x` is one sequence after another, and not those that the module itself has joined."""
        lengths = self.sequences.lengths_of([x])
        return lengths if lengths is not None and loop_syntax.in_loop() else None

    def _collapse(
        self,
        input: Tensor,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> Any:
        x = input.flatten() if dim is None else input.movedim(dim, 0)
        if (lengths := self._lengths_of(x)) is None:
            if self._lengths_of(input) is not None:
                raise NotImplementedError("unique_consecutive along another axis than the steps")
            positions = torch.arange(x.shape[0])
        else:
            positions = _positions(lengths, x)
        steps = torch.arange(x.shape[0])
        changes = x != x.index_select(0, (steps - 1).clamp(min=0))
        begins = (changes.flatten(1).any(1) if x.ndim > 1 else changes) | (positions == 0)
        kept = self._select(steps, begins)
        self._token_counts.append(kept.shape[0])
        results = [x.index_select(0, kept).movedim(0, dim or 0)]
        if return_inverse:
            runs = begins.long().cumsum(0)
            inverse = runs - runs.index_select(0, steps - positions)
            results.append(inverse.reshape(input.shape) if dim is None else inverse)
        if return_counts:
            ends = torch.cat([kept, torch.full((1,), x.shape[0])])
            results.append(ends.index_select(0, torch.arange(kept.shape[0]) + 1) - kept)
        return tuple(results) if results[1:] else results[0]

    def _masked_select(self, input: Tensor, mask: Tensor) -> Tensor:
        return self._select(*(x.flatten() for x in torch.broadcast_tensors(input, mask)))

    def _select(self, x: Tensor, flags: Tensor) -> Tensor:
        selected = x.index_select(0, flags.nonzero()[:, 0])
        if (before := self._lengths_of(x)) is not None:
            so_far, ends = functional.pad(flags.long().cumsum(0), (1, 0)), before.cumsum(0)
            lengths = so_far.index_select(0, ends) - so_far.index_select(0, ends - before)
            self.sequences.as_list(selected, lengths)
        if self._are_tokens(x):
            self._token_counts.append(selected.shape[0])
        return selected

    def _are_tokens(self, x: Tensor) -> bool:
        return x.ndim == 1 and any(internals.same_size(x.shape[0], n) for n in self._token_counts)

    def _item(self, x: Tensor, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, _EachRow):
            row = self._rows(x)
            return self._item(row, tuple(rest)) if rest else row
        if isinstance(first, slice) and rest and isinstance(rest[0], _EachRow):  # time first
            return self._item(self._rows(x.transpose(0, 1)), (first, *rest[1:]))
        is_cut = isinstance(first, slice) and isinstance(first.stop, EachLength)
        if is_cut and first.start in (None, 0) and first.step is None:
            return self._cut(x, first.stop.lengths)[(slice(None), *rest)]
        is_flags = isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 1
        if is_flags and (self._are_tokens(x) or self._lengths_of(x) is not None):
            return self._select(x, index)
        return x[index]

    def _cut(self, x: Tensor, stops: Tensor) -> Tensor:
        """`row[:n]`. Rows that are cut alike must get the same symbol for their size."""
        if (lengths := self._lengths_of(x)) is None:
            raise TypeError("a tensor that is not the loop's row is cut to that row's length")
        kept = next((new for old, at, new in self._cuts if old is lengths and at is stops), None)
        if kept is None:
            wanted = torch.where(stops < 0, lengths + stops, stops.long())
            self._cuts.append((lengths, stops, kept := wanted.clamp(min=0).minimum(lengths)))
        padded = self.sequences.pad_sequence([x], batch_first=True)
        return self.sequences.unpad_sequence(padded, kept, batch_first=True)[0]

    def _rows(self, x: Tensor) -> Any:
        if x.ndim == 1:
            return EachLength(x)
        lengths = self._full.setdefault(str(x.shape[:2]), torch.full(x.shape[:1], x.shape[1]))
        return self.sequences.unpad_sequence(x, lengths, batch_first=True)[0]

    def _is_row_loop(self, size: Any) -> bool:
        is_it = isinstance(size, SymInt) and loop_syntax.starts_loop_around(self.places)
        if is_it:
            self.loops.append(user_code.current_line() or "a loop")
        return is_it

    def _entry(self, x: Tensor) -> Any:
        if self._are_tokens(x):
            return _EachToken(x, self._select) if loop_syntax.starts_plain_filter() else None
        is_whole = x.ndim and self.sequences.lengths_of([x]) is None
        return self._rows(x) if is_whole and self._is_row_loop(x.shape[0]) else None

    def _index(self, indices: Range) -> _EachRow | None:
        *start, stop = indices.bounds
        return _EachRow() if start in ([], [0]) and self._is_row_loop(stop) else None

    def _either(self, for_rows: Any, usual: Any) -> Any:
        """The usual stand-in would make a `Loop` of the rows."""

        def call(*args: Any, **kwargs: Any) -> Any:
            chosen = for_rows if loop_syntax.starts_loop_around(self.places) else usual
            return chosen(*args, **kwargs)

        return call

    def _enumerate(self, items: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
        known = len(self.loops)
        entries = iter(items)
        is_rows = start == 0 and len(self.loops) > known
        return zip([_EachRow()], entries, strict=False) if is_rows else enumerate(entries, start)


def _iterating(original: Callable[[Any], Any], once: Callable[[Any], Any]) -> Any:
    def iterate(items: Any) -> Iterator[Any]:
        return original(items) if (entry := once(items)) is None else iter([entry])

    return iterate


def _positions(lengths: Tensor, x: Tensor) -> Tensor:
    return placeholder("Positions", [lengths], torch.int64, [x.shape[:1]])[0]
