"""Pooling in forms that leave the number of steps free, where PyTorch's own would fix it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.nn import functional

from onnxseq.convert.torch import internals, user_code
from onnxseq.errors import Error

# By function: the reduction, and the number of axes.
_POOLS, _ADAPTIVE_POOLS = (
    {
        getattr(functional, f"{prefix}{name}_pool{rank}d"): (reduce, rank)
        for name, reduce in (("max", torch.amax), ("avg", torch.mean))
        for rank in (1, 2, 3)
    }
    for prefix in ("", "adaptive_")
)
_WITH_INDICES = [getattr(functional, f"adaptive_max_pool{n}d_with_indices") for n in (1, 2, 3)]


def pooled(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of this call, if it is one that needs another form."""
    if func in _WITH_INDICES:
        raise Error(
            f"{user_code.current_line() or 'it'} asks adaptive pooling for its indices, which has "
            "no ONNX form. Leave out return_indices, or use max or argmax"
        )
    if kwargs.get("return_indices"):
        return None
    if func in _ADAPTIVE_POOLS:
        wanted = args[1] if args[1:] else kwargs["output_size"]
        return _adaptive(args[0], wanted, *_ADAPTIVE_POOLS[func])
    if func is functional.interpolate and kwargs.get("mode") == "area" and kwargs.get("size"):
        return _adaptive(args[0], kwargs["size"], torch.mean, args[0].ndim - 2)
    if func in _POOLS:
        given = dict(zip(("kernel_size", "stride", "padding"), args[1:], strict=False)) | kwargs
        if (divisor := given.pop("divisor_override", None)) and not given.get("ceil_mode"):
            area = math.prod(_per_axis(given["kernel_size"], _POOLS[func][1]))
            return func(args[0], **given | {"count_include_pad": True}) * (area / divisor)
        if not given.get("padding"):
            reduced = _whole_axes(args[0], given["kernel_size"], *_POOLS[func])
            if reduced is not None:
                return reduced
    return _max_pool1d(*args, **kwargs) if func is functional.max_pool1d else None


def _adaptive(x: Tensor, wanted: Any, reduce: Any, rank: int) -> Tensor:
    """Its windows are boxes, so the axes can be pooled one after another."""
    for axis, count in enumerate(_per_axis(wanted, rank), x.ndim - rank):
        size = x.shape[axis]
        if count is None or internals.same_size(count, size):
            continue
        if internals.same_size(count, 1):
            x = reduce(x, axis, keepdim=True)
        elif isinstance(size, int) and isinstance(count, int) and size % count == 0:
            x = reduce(x.unflatten(axis, (count, size // count)), axis + 1)
        else:
            x = _uneven_windows(x.movedim(axis, -1), count, reduce).movedim(-1, axis)
    return x.contiguous()


def _uneven_windows(x: Tensor, count: Any, reduce: Any) -> Tensor:
    size, windows = x.shape[-1], torch.arange(count)[:, None]
    divisor = torch.full((), count, dtype=torch.int64)
    starts, ends = windows * size // divisor, ((windows + 1) * size + count - 1) // divisor
    places = starts + torch.arange(size // count + 2)
    # A short window repeats its last entry, which a maximum does not notice.
    taken = x[..., torch.minimum(places, ends - 1)]
    if reduce is torch.amax:
        return taken.amax(-1)
    return taken.masked_fill(places >= ends, 0).sum(-1) / (ends - starts)[:, 0]


def _per_axis(given: Any, rank: int) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given] * rank


def _max_pool1d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's own freezes the length, and its two-dimensional one does not."""
    given = (kernel_size, stride or kernel_size, padding, dilation)
    window, step, margin, spacing = [
        (across, along[0] if isinstance(along, tuple | list) else along)
        for across, along in zip((1, 1, 0, 1), given, strict=True)
    ]
    return functional.max_pool2d(x.unsqueeze(-2), window, step, margin, spacing, ceil_mode).squeeze(
        -2
    )


def _whole_axes(x: Tensor, window: Any, reduce: Any, rank: int) -> Tensor | None:
    """A window as long as the sequence is a reduction, and ONNX's pools need a fixed one."""
    window = _per_axis(window, rank)
    axes = [k - rank for k, n in enumerate(window) if not internals.same_size(n, 1)]
    whole = all(internals.same_size(x.shape[axis], window[axis]) for axis in axes)
    varies = any(isinstance(n, SymInt) for n in window)
    return reduce(x, axes, keepdim=True) if whole and varies else None
