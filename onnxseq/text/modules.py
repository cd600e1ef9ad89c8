"""The modules of sentence-transformers that follow the transformer, and their nodes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.extras import require
from onnxseq.files import failing_to
from onnxseq.graph.building import FLOAT, INT64, Op, constant
from onnxseq.text.settings import EMBEDDING, parse, typed

# Older files have a flag for each mode. This is the order in which several are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")
_T = TypeVar("_T")


class Steps(NamedTuple):
    """The transformer's result. Each but `states` is `[batch, steps]`."""

    states: ir.Value
    pooled: ir.Value  # int64: 1 at the steps that count
    places: ir.Value  # int64: a real step's place among the real ones, from 1


@dataclass
class Pooling:
    pooling_mode: str | list[str]
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode

    def pool(self, op: Op, steps: Steps) -> ir.Value:
        """A text without tokens gives zeros, whatever the transformer made of the padding."""
        parts = [self._by(op, mode, steps) for mode in self.modes]
        has_steps = op.Greater(op.ReduceMax(steps.pooled, [1]), 0)
        joined = op.Concat(*parts, axis=1) if parts[1:] else parts[0]
        return op.Where(has_steps, joined, constant(op, 0, FLOAT))

    def _by(self, op: Op, mode: str, steps: Steps) -> ir.Value:
        states, pooled, places = steps
        if mode == "cls" and self.include_prompt:  # `pack` prunes the last layer for this form.
            return op.Gather(states, constant(op, 0, INT64), axis=1)
        if mode in ("cls", "lasttoken"):
            index = op.ArgMax(pooled, axis=1, select_last_index=int(mode == "lasttoken"))
            return op.GatherND(states, index, batch_dims=1)
        if mode == "max":
            counts = op.Unsqueeze(op.Cast(pooled, to=ir.DataType.BOOL), [2])
            lowest = constant(op, np.finfo(np.float32).min, FLOAT)
            return op.ReduceMax(op.Where(counts, states, lowest), [1], keepdims=0)
        weights = op.Cast(op.Mul(pooled, places) if mode == "weightedmean" else pooled, to=FLOAT)
        sums = op.ReduceSum(op.Mul(states, op.Unsqueeze(weights, [2])), [1], keepdims=0)
        total = op.Max(op.ReduceSum(weights, [1]), constant(op, 1, FLOAT))
        return op.Div(sums, op.Sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


@dataclass
class _DenseConfig:
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class Dense:
    def __init__(self, config: _DenseConfig, folder: Path) -> None:
        self._activation = activation_named(config.activation_function, _ACTIVATIONS)
        self._name, self._has_residual = folder.name, config.use_residual
        matrix = (config.out_features, config.in_features)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": matrix}
        if config.bias:
            shapes["linear.bias"] = matrix[:1]
        if config.use_residual and config.in_features != config.out_features:
            shapes["residual.weight"] = matrix
        self._weights = _weights(folder, shapes)

    def __call__(self, op: Op, x: ir.Value) -> ir.Value:
        stored = _stored(op, self._name, self._weights)
        y = op.Gemm(x, stored["linear.weight"], stored.get("linear.bias"), transB=1)
        y = activated(op, self._activation, y)
        if "residual.weight" in stored:
            x = op.Gemm(x, stored["residual.weight"], transB=1)
        return op.Add(y, x) if self._has_residual else y


class LayerNorm:
    def __init__(self, width: int, folder: Path) -> None:
        self._name = folder.name
        self._weights = _weights(folder, {"norm.weight": (width,), "norm.bias": (width,)})

    def __call__(self, op: Op, x: ir.Value) -> ir.Value:
        return op.LayerNormalization(x, *_stored(op, self._name, self._weights).values())


class Normalize:
    def __call__(self, op: Op, x: ir.Value) -> ir.Value:
        length = op.Sqrt(op.ReduceSum(op.Mul(x, x), [1]))
        return op.Div(x, op.Max(length, constant(op, 1e-12, FLOAT)))


class Dropout:
    def __call__(self, op: Op, x: ir.Value) -> ir.Value:
        return x


Module = Pooling | Dense | LayerNorm | Normalize | Dropout


def read_module(kind: str, folder: Path) -> Module:
    if kind not in (module.__name__ for module in get_args(Module)):
        raise Error(f"the model has the module {kind}, which onnxseq does not know")
    path = folder / "config.json"
    is_bare = kind in ("Normalize", "Dropout") and not path.exists()
    config = {} if is_bare else read(path, dict[str, Any])
    for port in (config.get("module_input_name"), config.get("module_output_name")):
        if port not in (None, EMBEDDING):
            raise Error(f"the model has a {kind} of {port}, and onnxseq knows one of {EMBEDDING}")
    if kind == "Dense":
        return Dense(typed(config, _DenseConfig, path), folder)
    if kind == "LayerNorm":
        return LayerNorm(typed(config.get("dimension"), int, path), folder)
    if kind != "Pooling":
        return Normalize() if kind == "Normalize" else Dropout()
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    pooling = typed({"pooling_mode": flagged or "mean"} | config, Pooling, path)
    if not pooling.modes or set(pooling.modes) - set(_MODES):
        raise Error(f"the model pools by {pooling.pooling_mode}, which onnxseq does not know")
    return pooling


def read(path: Path, kind: type[_T]) -> _T:
    with failing_to("read", path):
        return parse(path.read_bytes(), kind, path)


def activation_named(path: str, known: tuple[str, ...]) -> Any:
    """`path` names a class of PyTorch. It is never imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in known:
        raise Error(f"the model has the activation {path}, which onnxseq does not know")
    return name


def activated(op: Op, activation: str, x: ir.Value) -> ir.Value:
    if activation == "SiLU":
        return op.Mul(x, op.Sigmoid(x))
    return getattr(op, activation.capitalize())(x)


def _weights(folder: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    path, load = folder / "model.safetensors", require("safetensors.numpy", "text", "TextModel")
    if not path.exists():
        raise Error(f"{folder.name} has no model.safetensors, and pickled weights are never loaded")
    try:
        arrays = load.load_file(path)
    except Exception as error:
        raise Error(f"cannot read {path}: {error}") from None
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape:
            raise Error(f"expected {name} of shape {list(shape)} in {path}")
    return {name: arrays[name].astype(np.float32) for name in shapes}


def _stored(op: Op, prefix: str, weights: dict[str, np.ndarray]) -> dict[str, ir.Value]:
    return {
        name: op.builder.initializer(ir.tensor(array, name=f"{prefix}.{name}"))
        for name, array in weights.items()
    }
