"""Standard operators for which onnx's reference is missing something that real models use."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun

from onnxseq.errors import InputError
from onnxseq.graph.checks import failed_check
from onnxseq.runtime.reference.recurrent import GRU, LSTM, RNN
from onnxseq.runtime.reference.windows import AveragePool, Conv, ConvTranspose, MaxPool

Array = np.ndarray


class Gather(OpRun):
    """Also reports the checks that are built on it."""

    def _run(self, x: Array, indices: Array, axis: int = 0) -> tuple[Array]:
        try:
            return (np.take(x, indices, axis=axis),)
        except IndexError:
            if check := failed_check(self.onnx_node.name):
                raise InputError(check) from None
            raise


class Flatten(OpRun):
    """onnx's fails on an empty tensor."""

    def _run(self, x: Array, axis: int = 1) -> tuple[Array]:
        return (x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),)


class Loop(OpRun):
    """onnx's does not run without a condition, and flattens its scan outputs."""

    def need_context(self) -> bool:
        return True

    def _run(self, limit: Any = None, go: Any = None, *state: Any, **given: Any) -> tuple[Any, ...]:
        body, turns = given["body"], 0
        scans: list[list[Array]] = [[] for _ in body.output_names[1 + len(state) :]]
        conditional, go = go is not None, np.array(True) if go is None else go
        while (limit is None or turns < limit) and (go or not conditional):
            own = zip(body.input_names, (np.array(turns, np.int64), go, *state), strict=True)
            go, *results = body.run(None, {**given["context"], **dict(own)})
            for scan, item in zip(scans, results[len(state) :], strict=True):
                scan.append(item)
            state, turns = tuple(results[: len(state)]), turns + 1
        return (*state, *_stacked(body, scans))


class Scan(OpRun):
    """onnx's scans forwards along the first axis only."""

    def need_context(self) -> bool:
        return True

    def _run(self, *arrays: Array, **given: Any) -> tuple[Array, ...]:
        body, count = given["body"], len(arrays) - given["num_scan_inputs"]
        state, scanned = arrays[:count], arrays[count:]
        scans: list[list[Array]] = [[] for _ in body.output_names[count:]]

        def settings(side: str, values: Any) -> Any:
            names = (f"scan_{side}_axes", f"scan_{side}_directions")
            return zip(values, *(given.get(n) or [0] * len(values) for n in names), strict=True)

        ordered = [
            np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
            for x, axis, backwards in settings("input", scanned)
        ]
        for items in zip(*ordered, strict=True):
            own = zip(body.input_names, (*state, *map(np.asarray, items)), strict=True)
            results = body.run(None, {**given["context"], **dict(own)})
            state = tuple(results[:count])
            for scan, item in zip(scans, results[count:], strict=True):
                scan.append(item)
        return *state, *(
            np.moveaxis(stack[:: -1 if backwards else 1], 0, axis)
            for stack, axis, backwards in settings("output", _stacked(body, scans))
        )


def _stacked(body: Any, scans: list[list[Array]]) -> list[Array]:
    kinds = body.output_types[len(body.output_types) - len(scans) :]
    return [np.array(s) if s else _no_items(t) for s, t in zip(scans, kinds, strict=True)]


def _no_items(kind: onnx.TypeProto) -> Array:
    """As onnxruntime gives it, with 0 for each size that is not declared."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(
        kind.tensor_type.elem_type or onnx.TensorProto.FLOAT
    )
    return np.empty([0, *(dim.dim_value for dim in kind.tensor_type.shape.dim)], dtype)


class Softmax(OpRun):
    """Before opset 13, all axes from `axis` on count as one."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        axis = next((a.i for a in self.onnx_node.attribute if a.name == "axis"), 1)
        axes = tuple(range(axis % x.ndim, x.ndim))
        shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
        logs = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
        return (logs if self.op_type == "LogSoftmax" else np.exp(logs),)


class LogSoftmax(OpRun):
    """onnx's takes the logarithm of a softmax, which has by then underflowed."""

    def _run(self, x: Array, axis: int = -1) -> tuple[Array]:
        shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
        return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)),)


class BatchNormalization(OpRun):
    """Before opset 14, onnx's mistakes a `momentum` attribute for training mode."""

    def _run(self, x: Array, *statistics: Array, epsilon: float = 1e-5, **_: Any) -> tuple[Array]:
        scale, bias, mean, variance = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class Erf(OpRun):
    """onnx's computes in float32, whatever the type."""

    def _run(self, x: Array) -> tuple[Array]:
        values = np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size)
        return (values.reshape(x.shape).astype(x.dtype),)


class ScatterElements(OpRun):
    """onnx's loops in Python, and a gradient has many elements."""

    def _run(
        self, x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
    ) -> tuple[Array]:
        y = x.copy()
        places: list[Array] = list(np.indices(indices.shape, sparse=True))
        places[axis] = indices
        if reduction == "none":
            y[tuple(places)] = updates
        else:
            combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
            combine[reduction].at(y, tuple(places), updates)
        return (y,)


class LayerNormalization(OpRun):
    """onnx's computes in float32, whatever the type."""

    def _run(self, x: Array, scale: Array, bias: Any = None, **given: Any) -> tuple[Array, ...]:
        axes = tuple(range(given["axis"] % x.ndim, x.ndim))
        mean = x.mean(axes, np.float64, keepdims=True)
        inverse = (((x - mean) ** 2).mean(axes, keepdims=True) + given["epsilon"]) ** -0.5
        y = (x - mean) * inverse * scale + (0 if bias is None else bias)
        return y.astype(x.dtype), mean.astype(np.float32), inverse.astype(np.float32)


class RMSNormalization(OpRun):
    """onnx's computes in float32, whatever the type."""

    def _run(self, x: Array, scale: Array, **given: Any) -> tuple[Array]:
        axes = tuple(range(given["axis"] % x.ndim, x.ndim))
        square = np.square(x, dtype=np.float64).mean(axes, keepdims=True)
        return ((x / np.sqrt(square + given["epsilon"]) * scale).astype(scale.dtype),)


def corrections(opset: int) -> list[type[OpRun]]:
    chosen: list[type[OpRun]] = [Erf, Flatten, Gather, LayerNormalization, Loop, ScatterElements]
    chosen += [RMSNormalization, Conv, ConvTranspose, AveragePool, MaxPool, LSTM, GRU, RNN, Scan]
    chosen += [Softmax, type("LogSoftmax", (Softmax,), {})] if opset < 13 else [LogSoftmax]
    return [*chosen, BatchNormalization] if opset < 14 else chosen
