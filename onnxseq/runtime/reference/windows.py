"""Numpy references for two operators that the gradients of convolutions and pooling lean on."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

Array = np.ndarray


def _settings(given: dict[str, Any], name: str, count: int, usual: int) -> Array:
    return np.array(given.get(name) or [usual] * count)


def _head(total: Array, given: dict[str, Any]) -> Array:
    """The part of an automatic padding that goes before the data."""
    return total // 2 if given["auto_pad"] == "SAME_UPPER" else total - total // 2


def _taps(
    offset: tuple[int, ...], counts: Any, strides: Array, dilations: Array
) -> tuple[Any, ...]:
    """Indexes what one place of the kernel sees in each of `counts` windows."""
    axes = zip(offset * dilations, counts, strides, strict=True)
    return ..., *(slice(first, first + count * stride, stride) for first, count, stride in axes)


class ConvTranspose(OpRun):
    """onnx's mixes up groups, and loops over every element in Python."""

    def _run(self, x: Array, w: Array, b: Array | None = None, **given: Any) -> tuple[Array]:
        (batch, _, *sizes), kernel, groups = x.shape, np.array(w.shape[2:]), given["group"]
        strides, dilations = (_settings(given, n, len(sizes), 1) for n in ("strides", "dilations"))
        whole = (np.array(sizes) - 1) * strides + (kernel - 1) * dilations + 1
        whole += _settings(given, "output_padding", len(sizes), 0)
        if given.get("output_shape") or given["auto_pad"].startswith("SAME"):
            kept = np.array((given.get("output_shape") or list(sizes * strides))[-len(sizes) :])
            before = _head(np.maximum(whole - kept, 0), given)
        else:
            before, after = _settings(given, "pads", 2 * len(sizes), 0).reshape(2, -1)
            kept = whole - before - after
        y = np.zeros((batch, groups * w.shape[1], *np.maximum(whole, before + kept)), x.dtype)
        x = x.reshape(batch, groups, len(w) // groups, *sizes)
        for offset in np.ndindex(*kernel):
            weights = w[..., *offset].reshape(groups, -1, w.shape[1])
            share = np.einsum("ngc...,gcm->ngm...", x, weights, optimize=True)
            y[_taps(offset, sizes, strides, dilations)] += share.reshape(*y.shape[:2], *sizes)
        crop: Any = (..., *map(slice, before, before + kept))
        y = y[crop]
        return (y if b is None else y + b.reshape(-1, *[1] * len(sizes)),)


class MaxPool(OpRun):
    """onnx's gives wrong indices at stride 1."""

    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:
        sizes, kernel = np.array(x.shape[2:]), np.array(given["kernel_shape"])
        strides, dilations = (_settings(given, n, len(sizes), 1) for n in ("strides", "dilations"))
        reach = (kernel - 1) * dilations + 1
        if given["auto_pad"].startswith("SAME"):
            counts = -(-sizes // strides)
            before = _head(np.maximum((counts - 1) * strides + reach - sizes, 0), given)
        else:
            before, after = _settings(given, "pads", 2 * len(sizes), 0).reshape(2, -1)
            room = sizes + before + after - reach
            counts = (-(-room // strides) if given.get("ceil_mode") else room // strides) + 1
            if given.get("ceil_mode"):  # The last window may not start in the padding.
                counts -= (counts - 1) * strides >= sizes + before
        positions = np.arange(x.size).reshape(x.shape)
        if given.get("storage_order"):
            flipped = positions.reshape(*x.shape[:2], *sizes[::-1])
            positions = flipped.transpose(0, 1, *range(x.ndim - 1, 1, -1))
        pads = [(0, 0), (0, 0), *zip(before, counts * strides + reach, strict=True)]
        values, positions = np.pad(x, pads), np.pad(positions, pads, constant_values=-1)
        y, indices = (
            np.zeros((*x.shape[:2], *counts), x.dtype),
            np.full((*x.shape[:2], *counts), -1),
        )
        for offset in np.ndindex(*kernel):
            taps = _taps(offset, counts, strides, dilations)
            wins = (positions[taps] >= 0) & ((indices < 0) | (values[taps] > y))
            y, indices = np.where(wins, values[taps], y), np.where(wins, positions[taps], indices)
        return (y, indices)[: len(self.output)]
