"""Numpy references for convolutions and pooling.

onnx's are slow, and wrong for groups and indices. Where automatic padding is open to doubt, these
do what onnxruntime does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

Array = np.ndarray


class _Kernel:
    """A node's kernel, and how it moves."""

    def __init__(self, shape: Any, given: dict[str, Any]) -> None:
        self.shape, self._given = np.array(shape), given
        self.strides, self.dilations = self.setting("strides", 1), self.setting("dilations", 1)
        self.reach = (self.shape - 1) * self.dilations + 1
        self.pads_itself = given["auto_pad"].startswith("SAME")
        self.pads = np.reshape(given.get("pads") or [0] * 2 * len(shape), (2, -1))

    def setting(self, name: str, usual: int) -> Array:
        return np.array(self._given.get(name) or [usual] * len(self.shape))

    def split(self, total: Array, nudge: Any = 0) -> Array:
        """An automatic padding's parts before and after the data. A negative one crops it."""
        before = np.trunc((total + nudge + (self._given["auto_pad"] == "SAME_LOWER")) / 2)
        return np.array([before, total - before], np.int64)

    def taps(self, counts: Any) -> Iterator[tuple[Any, Any]]:
        """Each place of the kernel, and an index of what it sees in each of `counts` windows."""
        for place in np.ndindex(*self.shape):
            axes = zip(place * self.dilations, counts, self.strides, strict=True)
            yield place, _trailing(slice(first, first + n * step, step) for first, n, step in axes)


class _Windows:
    """The positions of a kernel over an input of these `sizes`."""

    def __init__(self, sizes: Any, shape: Any, given: dict[str, Any], *, pools: bool) -> None:
        sizes, kernel = np.array(sizes), _Kernel(shape, given)
        self._kernel, (self._before, self._after) = kernel, kernel.pads
        if kernel.pads_itself:
            covered = (-(-sizes // kernel.strides) - 1) * kernel.strides
            total = covered + (kernel.shape if pools else kernel.reach) - sizes
            self._before, self._after = kernel.split(total, 0 if pools else total < 0)
        room = sizes + self._before + self._after - kernel.reach
        # Pooling has one window even on an input that is a little too short for it.
        self.counts = (np.trunc if pools else np.floor)(room / kernel.strides).astype(int) + 1
        if given.get("ceil_mode"):  # The last window may not start in the padding.
            counts = -(-room // kernel.strides) + 1
            self.counts = counts - ((counts - 1) * kernel.strides >= sizes + self._before)

    def views(self, x: Array, padding: Any = 0, beyond: Any = 0) -> Iterator[tuple[Any, Array]]:
        """What each place of the kernel sees. With `ceil_mode`, it may see `beyond` the padding."""
        outer, kernel = [(0, 0)] * 2, self._kernel
        widths = np.maximum([self._before, self._after], 0).T
        x = np.pad(x, [*outer, *widths], constant_values=padding)
        x = x[_trailing(slice(max(-before, 0), None) for before in self._before)]
        x = np.pad(x, [*outer, *((0, step) for step in kernel.strides)], constant_values=beyond)
        return ((place, x[index]) for place, index in kernel.taps(self.counts))


class Conv(OpRun):
    def _run(self, x: Array, w: Array, b: Array | None = None, **given: Any) -> tuple[Array]:
        windows, groups = _Windows(x.shape[2:], w.shape[2:], given, pools=False), given["group"]
        positions = windows.counts.prod()
        y = np.zeros((len(x), groups, len(w) // groups, positions), _summed_in(x))
        for place, seen in windows.views(x.astype(y.dtype)):
            weights = w[..., *place].reshape(groups, -1, w.shape[1])
            y += weights @ seen.reshape(len(x), groups, w.shape[1], positions)
        return (_biased(y.reshape(len(x), len(w), *windows.counts), b).astype(x.dtype),)


class ConvTranspose(OpRun):
    def _run(self, x: Array, w: Array, b: Array | None = None, **given: Any) -> tuple[Array]:
        (batch, _, *sizes), kernel, groups = x.shape, _Kernel(w.shape[2:], given), given["group"]
        whole = (np.array(sizes) - 1) * kernel.strides + kernel.reach
        whole += kernel.setting("output_padding", 0)
        before, kept = kernel.pads[0], whole - kernel.pads.sum(0)
        if given.get("output_shape"):
            kept = np.array(given["output_shape"][-len(sizes) :])
            total = np.maximum(whole - kept, 0)
            before = total // 2 if given["auto_pad"] == "SAME_UPPER" else total - total // 2
        elif kernel.pads_itself:
            kept = np.minimum(sizes * kernel.strides, whole)
            before = kernel.split(whole - kept)[0]
        y = np.zeros((batch, groups * w.shape[1], *np.maximum(whole, before + kept)), x.dtype)
        x = x.reshape(batch, groups, len(w) // groups, *sizes)
        for place, index in kernel.taps(sizes):
            weights = w[..., *place].reshape(groups, -1, w.shape[1])
            share = np.einsum("ngc...,gcm->ngm...", x, weights, optimize=True)
            y[index] += share.reshape(*y.shape[:2], *sizes)
        return (_biased(y[_trailing(map(slice, before, before + kept))], b),)


class AveragePool(OpRun):
    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        windows = _Windows(x.shape[2:], given["kernel_shape"], given, pools=True)
        total = sum(seen for _, seen in windows.views(x.astype(_summed_in(x))))
        ones, padding = np.ones((1, 1, *x.shape[2:])), given.get("count_include_pad") or 0
        count = sum(seen for _, seen in windows.views(ones, padding))
        return ((total / np.maximum(count, 1)).astype(x.dtype),)


class MaxPool(OpRun):
    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:
        windows = _Windows(x.shape[2:], given["kernel_shape"], given, pools=True)
        positions = np.arange(x.size).reshape(x.shape)
        if given.get("storage_order"):
            flipped = positions.reshape(*x.shape[:2], *x.shape[:1:-1])
            positions = flipped.transpose(0, 1, *range(x.ndim - 1, 1, -1))
        y = np.zeros((*x.shape[:2], *windows.counts), x.dtype)
        indices = np.full(y.shape, -1)
        views = windows.views(x), windows.views(positions, padding=-1, beyond=-1)
        for (_, seen), (_, at) in zip(*views, strict=True):
            wins = (at >= 0) & ((indices < 0) | (seen > y))
            y, indices = np.where(wins, seen, y), np.where(wins, at, indices)
        return (y, indices)[: len(self.output)]


def _trailing(slices: Iterable[slice]) -> Any:
    return ..., *slices


def _summed_in(x: Array) -> np.dtype:
    return np.promote_types(x.dtype, np.float32)


def _biased(y: Array, b: Array | None) -> Array:
    return y if b is None else y + b.reshape(-1, *[1] * (y.ndim - 2))
