"""Keeps sizes and lengths symbolic where a module turns them into Python or numpy values.

A tensor of unknown size stands for its own `.tolist()` and `.numpy()`. What is then commonly done
to a list or an array of lengths is done to that tensor.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals
from onnxseq.convert.torch.packed import Sequences

_POOLS: dict[Any, Any] = {
    functional.max_pool1d: (torch.amax, 1),
    functional.max_pool2d: (torch.amax, 2),
    functional.avg_pool1d: (torch.mean, 1),
    functional.avg_pool2d: (torch.mean, 2),
}
_ADAPTIVE_POOLS: dict[Any, Any] = {
    functional.adaptive_max_pool1d: torch.amax,
    functional.adaptive_avg_pool1d: torch.mean,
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
def symbolic_values(sequences: Sequences, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """`namespaces` are the globals of the module's code, where we shadow a few builtins."""
    shadows = _builtins(sequences)
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(internals.replaced(owner, name, value))

        for namespace in namespaces:
            for name in shadows.keys() - namespace.keys():
                replace(namespace, name, shadows[name])
        from_numpy = torch.from_numpy
        replace(torch, "from_numpy", lambda x: x if isinstance(x, Tensor) else from_numpy(x))
        for name in ("LongTensor", "IntTensor", "FloatTensor"):
            replace(torch, name, _constructor(getattr(torch, name), sequences))
        tolist = internals.TracedTensor.tolist
        replace(internals.TracedTensor, "tolist", lambda x: x if _varies(x) else tolist(x))
        replace(Tensor, "copy", lambda x: x.clone())
        replace(Tensor, "astype", lambda x, kind: x.to(from_numpy(np.empty(0, _real(kind))).dtype))
        replace(Tensor, "__array_function__", _array_function)
        stack.enter_context(_Calls(sequences))
        yield


def _varies(x: Any) -> bool:
    return isinstance(x, Tensor) and any(isinstance(size, SymInt) for size in x.shape)


def _as_tensor(items: Any, sequences: Sequences) -> Tensor | None:
    """The tensor that a list of lengths stands for, if it stands for one."""
    if _varies(items):
        return items
    lengths = sequences.lengths_of(items)
    return lengths if lengths is not None and isinstance(items[0], SymInt) else None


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
        if len(args) == 1 and (tensor := _as_tensor(args[0], sequences)) is not None:
            return tensor.to(real.dtype, copy=True)
        if any(isinstance(arg, SymInt) for arg in args):
            return torch.zeros(args, dtype=real.dtype)
        return real(*args, **kwargs)

    return _disguised(real, construct)


def _builtins(sequences: Sequences) -> dict[str, Any]:
    def length(x: Any) -> Any:
        lengths = x if isinstance(x, Tensor) and x.ndim else sequences.lengths_of(x)
        return len(x) if lengths is None else lengths.shape[0]

    def integer(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 else None
        if isinstance(x, Tensor):
            return x.long().item()
        return torch.sym_int(x) if isinstance(x, SymInt | torch.SymFloat) else int(*args, **kwargs)

    def as_list(*args: Any) -> Any:
        return args[0] if args and _varies(args[0]) and args[0].ndim == 1 else list(*args)

    def reduction(name: str) -> Callable[..., Any]:
        def reduce(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                items = list(args[0]) if isinstance(args[0], Iterator) else args[0]
                if (tensor := _as_tensor(items, sequences)) is not None and tensor.ndim == 1:
                    return getattr(tensor, name)()
                args = (items,)
            return getattr(builtins, name)(*args, **kwargs)

        return reduce

    return {
        "len": length,
        "int": _disguised(int, integer),
        "list": _disguised(list, as_list),
        **{name: reduction(name) for name in ("max", "min", "sum")},
    }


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
        kwargs = {name: _real(value) for name, value in (kwargs or {}).items()}
        result = self._instead(func, args, kwargs) if args else None
        return func(*args, **kwargs) if result is None else result

    def _instead(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, second = args[0], args[1] if len(args) > 1 else None
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            is_method = func is Tensor.new_tensor
            tensor = _as_tensor(second if is_method else x, self.sequences)
            if tensor is None:
                return None
            return tensor.to(kwargs.get("dtype") or (x if is_method else tensor).dtype, copy=True)
        if not _varies(x):
            return None
        if func is Tensor.numpy:
            return x
        if func is Tensor.__getitem__ and isinstance(second, slice):
            return x.flip(0) if second == slice(None, None, -1) else None
        if func in (torch.split, Tensor.split) and args[2:] in ((), (0,)) and not kwargs.get("dim"):
            lengths = _as_tensor(second, self.sequences)
            return None if lengths is None else self.sequences.as_list(x, lengths.long())
        if kwargs.get("return_indices"):
            return None
        if func in _ADAPTIVE_POOLS and second in (1, (1,), [1]):
            return _ADAPTIVE_POOLS[func](x, -1, keepdim=True)
        if func in _POOLS and len(args) < 4 and not kwargs.get("padding"):
            return _pool_whole_axes(x, kwargs.get("kernel_size", second), *_POOLS[func])
        return None


def _pool_whole_axes(x: Tensor, window: Any, reduce: Any, rank: int) -> Tensor | None:
    """A window as long as the sequence is a reduction, and ONNX's pools need a fixed one."""
    window = list(window) if isinstance(window, tuple | list) else [window] * rank
    axes = [k - rank for k, n in enumerate(window) if not internals.same_size(n, 1)]
    whole = all(internals.same_size(x.shape[axis], window[axis]) for axis in axes)
    varies = any(isinstance(n, SymInt) for n in window)
    return reduce(x, axes, keepdim=True) if whole and varies else None
