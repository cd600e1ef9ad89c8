"""Keeps sizes and lengths symbolic where a module turns them into Python or numpy values.

A tensor of unknown size stands for its own `.tolist()` and `.numpy()`. What is then commonly done
to a list or an array of lengths is done to that tensor.
"""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.each_length import EachLength
from onnxseq.convert.torch.loops.sequences import Counted, Range, Steps, size_of
from onnxseq.convert.torch.loops.state import Growing
from onnxseq.convert.torch.loops.tracing import Loops
from onnxseq.convert.torch.packed import Sequences
from onnxseq.convert.torch.pooling import pooled

# Functions whose arguments are sizes, from this position on.
_TAKE_SIZES: dict[Any, int] = {
    **dict.fromkeys((torch.arange, torch.zeros, torch.ones, torch.empty), 0),
    **dict.fromkeys((Tensor.view, Tensor.reshape, Tensor.expand, Tensor.repeat, Tensor.narrow), 1),
    **dict.fromkeys((Tensor.select, torch.select, torch.narrow), 1),
    **dict.fromkeys((Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty), 1),
}
_NUMPY: dict[Any, Callable[..., Tensor]] = {
    np.sort: lambda x: x.sort()[0],
    np.argsort: lambda x, kind=None: x.sort()[1],
    np.flip: lambda x, axis=0: x.flip(axis),
    np.copy: torch.clone,
    np.max: torch.max,
    np.amax: torch.max,
    np.sum: torch.sum,
}


@contextmanager
def symbolic_values(
    sequences: Sequences, loops: Loops, namespaces: Iterable[dict[str, Any]]
) -> Iterator[None]:
    """`namespaces` are the globals of the module's code, where we shadow a few builtins."""
    shadows = _builtins(sequences, loops) | _pairings(loops)
    variable = _disguised(Variable, lambda x, *_, **__: x.detach())
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(internals.replaced(owner, name, value))

        for namespace in namespaces:
            for name in shadows.keys() - namespace.keys():
                replace(namespace, name, shadows[name])
            for name, value in list(namespace.items()):
                if value is np or value is Variable:
                    replace(namespace, name, _Numpy(sequences) if value is np else variable)
        replace(torch.autograd, "Variable", variable)
        from_numpy = torch.from_numpy
        replace(torch, "from_numpy", lambda x: x if isinstance(x, Tensor) else from_numpy(x))
        for name in ("LongTensor", "IntTensor", "FloatTensor"):
            replace(torch, name, _constructor(getattr(torch, name), sequences))
        tolist = internals.TracedTensor.tolist
        replace(internals.TracedTensor, "tolist", lambda x: x if _varies(x) else tolist(x))
        replace(Tensor, "__iter__", _iterating(Tensor.__iter__, loops))
        replace(SymInt, "__rmul__", _repeating(SymInt.__rmul__, sequences))
        replace(Tensor, "copy", lambda x: x.clone())
        replace(Tensor, "astype", _astype)
        replace(Tensor, "__array_function__", _array_function)
        stack.enter_context(_Calls(sequences))
        stack.enter_context(loops)
        yield


def _varies(x: Any) -> bool:
    return isinstance(x, Tensor) and any(isinstance(size, SymInt) for size in x.shape)


def _as_tensor(items: Any, sequences: Sequences) -> Tensor | None:
    """The tensor that a list of lengths stands for, if it stands for one."""
    if isinstance(items, Range):
        return torch.arange(*items.bounds)
    if _varies(items):
        return items
    lengths = sequences.lengths_of(items)
    return lengths if lengths is not None and not isinstance(items[0], Tensor) else None


def _as_data(items: Any, sequences: Sequences) -> Tensor | None:
    """The same, for `torch.tensor`, which also takes a list of sequences of one length."""
    if sequences.lengths_of(items) is not None and isinstance(items[0], Tensor):
        return sequences.pad_sequence(items, batch_first=True)
    return _as_tensor(items, sequences)


def _iterating(original: Callable[[Tensor], Iterator[Any]], loops: Loops) -> Any:
    def iterate(x: Tensor) -> Iterator[Any]:
        are_lengths = _varies(x) and x.ndim == 1 and not x.is_floating_point()
        if are_lengths and user_code.in_plain_map():
            return iter([EachLength(x)])
        return original(x) if (counted := loops.counted(x)) is None else iter(counted)

    return iterate


def _repeating(multiply: Callable[[SymInt, Any], Any], sequences: Sequences) -> Any:
    """`[steps] * batch`, a length for each row, and `[0] * (steps - len(tags))`, their padding."""

    def repeat(count: SymInt, other: Any) -> Any:
        if not isinstance(other, list | tuple) or [*map(type, other)] not in ([SymInt], [int]):
            return multiply(count, other)
        if sequences.depends_on_list(count):
            return _Padding(sequences, other[0], count)
        return torch.full((count,), other[0])

    return repeat


@dataclass(frozen=True)
class _Padding:
    sequences: Sequences
    value: int
    count: Any

    def __radd__(self, steps: Tensor) -> Tensor:
        width, lengths = self.count + steps.shape[0], self.sequences.lengths_of([steps])
        if lengths is None or self.sequences.depends_on_list(width):
            raise TypeError("a sequence is extended, and not to a common length")
        padded = self.sequences.pad(steps, lengths, self.value, width)
        return self.sequences.as_list(padded.flatten(0, 1), torch.full_like(lengths, width))[0]


class _Numpy:
    """numpy, but for the functions that would read a symbolic value without asking it."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def arange(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(bound, SymInt | Tensor) for bound in args):
            return torch.arange(*args)
        return np.arange(*args, **kwargs)

    def array(self, items: Any, dtype: Any = None, **kwargs: Any) -> Any:
        if (tensor := _as_tensor(items, self._sequences)) is None:
            return np.array(items, _real(dtype), **kwargs)
        return tensor.clone() if dtype is None else _astype(tensor, dtype)

    asarray = array


def _astype(x: Tensor, kind: Any) -> Tensor:
    return x.to(getattr(torch, np.dtype(_real(kind)).name), copy=True)


class _Disguise(type):
    """A class that is called in the place of `real`, and otherwise passes for it."""

    real: Any
    call: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.call(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real) or (cls.real is int and isinstance(instance, SymInt))

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __eq__(cls, other: object) -> bool:
        return cls.real == _real(other)

    def __hash__(cls) -> int:
        return hash(cls.real)


def _disguised(real: Any, call: Callable[..., Any]) -> Any:
    return _Disguise(real.__name__, (), {"real": real, "call": staticmethod(call)})


def _real(kind: Any) -> Any:
    return kind.real if isinstance(kind, _Disguise) else kind


def _constructor(real: Any, sequences: Sequences) -> Any:
    def construct(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and (tensor := _as_data(args[0], sequences)) is not None:
            return tensor.to(real.dtype, copy=True)
        if any(isinstance(arg, SymInt) for arg in args):
            return torch.zeros(args, dtype=real.dtype)
        return real(*args, **kwargs)

    return _disguised(real, construct)


def _builtins(sequences: Sequences, loops: Loops) -> dict[str, Any]:
    def length(x: Any) -> Any:
        if isinstance(x, Growing):
            return x.size
        if (counted := loops.counted(x)) is not None:
            return torch.sym_max(counted.size, 0) if isinstance(x, Range) else counted.size
        lengths = x if isinstance(x, Tensor) and x.ndim else sequences.lengths_of(x)
        return len(x) if lengths is None else lengths.shape[0]

    def integer(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 else None
        if isinstance(x, EachLength):
            return EachLength(x.lengths.long())
        if isinstance(x, Tensor):
            return x.long().item()
        return torch.sym_int(x) if isinstance(x, SymInt | torch.SymFloat) else int(*args, **kwargs)

    def as_list(*args: Any) -> Any:
        tensor = _as_tensor(args[0], sequences) if args else None
        if tensor is not None and tensor.ndim == 1:
            return tensor
        counted = loops.counted(args[0]) if args else None
        if isinstance(counted, Steps):
            return counted.copy()
        return list(*args) if counted is None else counted

    def as_range(*bounds: Any) -> Any:
        bounds = tuple(integer(n) if isinstance(n, Tensor) else n for n in bounds)
        is_symbolic = any(isinstance(bound, SymInt) for bound in bounds)
        return Range(loops.rounds, *bounds) if is_symbolic else range(*bounds)

    def in_order(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
        if key is None and (tensor := _as_tensor(items, sequences)) is not None:
            return tensor.sort(descending=reverse)[0]
        return sorted(items, key=key, reverse=reverse)

    def reduction(name: str) -> Callable[..., Any]:
        def reduce(*args: Any, **kwargs: Any) -> Any:
            if name != "sum" and len(args) == 2 and any(isinstance(x, EachLength) for x in args):
                return EachLength.apply(getattr(torch, f"{name}imum"), *args)
            if len(args) == 1 and not kwargs:
                items = list(args[0]) if isinstance(args[0], Iterator) else args[0]
                if (tensor := _as_tensor(items, sequences)) is not None and tensor.ndim == 1:
                    return getattr(tensor, name)()
                if name == "sum" and isinstance(steps := loops.counted(items), Steps):
                    return steps.stacked().sum(0)
                args = (items,)
            return getattr(builtins, name)(*args, **kwargs)

        return reduce

    return {
        "len": length,
        "int": _disguised(int, integer),
        "sorted": in_order,
        "range": _disguised(range, as_range),
        "list": _disguised(list, as_list),
        **{name: reduction(name) for name in ("max", "min", "sum")},
    }


def _pairings(loops: Loops) -> dict[str, Any]:
    """Python's own would start a loop for each argument, or count in plain numbers."""

    def counted_or_same(items: Any) -> Any:
        return items if (counted := loops.counted(items)) is None else counted

    def zipped(*given: Any, strict: bool = False) -> Any:
        every = [counted_or_same(items) for items in given]
        if not any(isinstance(items, Counted) for items in every):
            return zip(*given, strict=strict)
        if not all(isinstance(items, Counted) for items in every):
            return zip(*map(_unrolled, every), strict=strict)
        size, takers = functools.reduce(_fewer, map(size_of, every)), [x.at for x in every]
        return Counted(loops.rounds, size, lambda i: tuple(at(i) for at in takers))

    def numbered(iterable: Any, start: Any = 0) -> Any:
        if not isinstance(items := counted_or_same(iterable), Counted):
            return enumerate(iterable, start)
        at = items.at
        return Counted(loops.rounds, items.size, lambda i: (start + i, at(i)))

    def backwards(items: Any) -> Any:
        return reversed(items if isinstance(items, Tensor) else counted_or_same(items))

    return {
        "zip": _disguised(zip, zipped),
        "enumerate": _disguised(enumerate, numbered),
        "reversed": _disguised(reversed, backwards),
    }


def _fewer(a: Any, b: Any) -> Any:
    return a if internals.same_size(a, b) else torch.sym_min(a, b)


def _unrolled(items: Any) -> Any:
    """Item by item, beside something of a fixed length, which is to end first."""
    if not isinstance(items, Counted):
        return items
    return map(items.at, itertools.takewhile(lambda i: i < items.size, itertools.count()))


def _array_function(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in _NUMPY and _varies(self):
        return _NUMPY[function](*args, **kwargs)
    return function.__wrapped__(*args, **kwargs)


class _Calls(TorchFunctionMode):
    def __init__(self, sequences: Sequences) -> None:
        super().__init__()
        self.sequences = sequences

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.type and len(args) == 2 and isinstance(args[1], _Disguise):
            return args[0].to(args[1].dtype)
        args = tuple(map(_real, args))
        kwargs = {name: _real(value) for name, value in (kwargs or {}).items()}
        if func in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
            kwargs.pop("stable", None)  # ONNX's sort always is, and PyTorch cannot translate this.
        elif func in _TAKE_SIZES:
            args = (*args[: _TAKE_SIZES[func]], *map(_as_size, args[_TAKE_SIZES[func] :]))
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            x, index = args[0], _as_index(args[1])
            entries = index if isinstance(index, tuple) else (index,)
            if any(isinstance(entry, SymInt) for entry in entries):
                x, index = _selected(x, entries)
            args = (x, index, *args[2:])
        result = self._instead(func, args, kwargs) if args else None
        return func(*args, **kwargs) if result is None else result

    def _instead(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, second = args[0], args[1] if len(args) > 1 else None
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            is_method = func is Tensor.new_tensor
            tensor = _as_data(second if is_method else x, self.sequences)
            if tensor is None:
                return None
            return tensor.to(kwargs.get("dtype") or (x if is_method else tensor).dtype, copy=True)
        if func == internals.READ_DATA:
            return x.detach()
        if not _varies(x):
            return None
        if func is Tensor.numpy:
            return x
        if func is Tensor.__getitem__ and isinstance(second, slice):
            return x.flip(0) if second == slice(None, None, -1) else None
        if func in (torch.split, Tensor.split) and args[2:] in ((), (0,)) and not kwargs.get("dim"):
            lengths = _as_tensor(second, self.sequences)
            return None if lengths is None else self.sequences.as_list(x, lengths.long())
        return pooled(func, args, kwargs)


def _as_size(size: Any) -> Any:
    """PyTorch reads a tensor that is given as a size behind the tracer's back."""
    if isinstance(size, tuple | list):
        return [_as_size(entry) for entry in size]
    is_count = isinstance(size, Tensor) and size.ndim == 0 and not size.is_floating_point()
    return size.item() if is_count else size


def _as_index(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_as_index, index))
    if isinstance(index, slice):
        return slice(*map(_as_size, (index.start, index.stop, index.step)))
    return torch.arange(*index.bounds) if isinstance(index, Range) else index


def _selected(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """A view and the rest of the index. PyTorch takes a symbolic `t` only in a plain `x[:, t]`."""
    basic, rest = list[Any](), list[Any]()
    for entry in index:
        is_mask = isinstance(entry, Tensor) and entry.dtype == torch.bool
        is_advanced = isinstance(entry, Tensor | list)
        basic += [slice(None)] * (entry.ndim if is_mask else 1) if is_advanced else [entry]
        if not isinstance(entry, int | SymInt):
            rest.append(entry if is_advanced or entry is ... else slice(None))
    return x[*basic], tuple(rest) if any(entry is ... for entry in rest) else (*rest, ...)
