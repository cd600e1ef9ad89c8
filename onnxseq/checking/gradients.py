"""Checks gradients against central differences of the forward model, in float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.checking.compare import Difference, worst
from onnxseq.errors import Error
from onnxseq.model.operators import without_functions
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.gradient_io import METADATA_KEY, SUFFIX, GradientPorts

# A step can straddle a kink, such as relu's, and a smaller one then steps past the trouble.
_STEPS = (1e-7, 1e-9, 1e-5)
_SINGLE = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def forward_part(model: onnx.ModelProto, ports: GradientPorts) -> onnx.ModelProto:
    """A gradient model without what `grad` added."""
    forward = ir.from_proto(model)
    graph, (given, returned) = forward.graph, ({name + SUFFIX for name in side} for side in ports)
    graph.outputs[:] = [y for y in graph.outputs if y.name not in returned]
    RemoveUnusedNodesPass()(forward)
    graph.inputs[:] = [x for x in graph.inputs if x.name not in given]
    del forward.metadata_props[METADATA_KEY]
    return ir.to_proto(forward)


def random_gradient(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    """Of norm 1, so that gradients, and their rounding, do not grow with the batch.

    It is less where `y` is as huge as a mask's fill, whose rounding would drown all differences.
    """
    weights = np.nan_to_num(1e4 / np.maximum(np.abs(y), 1e4))
    return np.asarray(weights * rng.standard_normal(y.shape) / max(y.size, 1) ** 0.5, y.dtype)


class FiniteDifferences:
    def __init__(self, forward: onnx.ModelProto, ports: GradientPorts) -> None:
        from onnxseq.runtime.backends.reference import (
            ReferenceBackend,  # Slow, and not needed to serve.
        )

        self._ports = ports
        precise = _in_float64(forward)
        self._weights = {
            name: value.const_value.numpy()
            for name, value in precise.graph.initializers.items()
            if name in ports.wrt and value.const_value is not None
        }
        self._backend = ReferenceBackend(ir.to_proto(precise), any_precision=True)

    def check(self, feeds: Feeds, results: Mapping[str, Any], tolerance: float) -> Difference:
        """Along one random direction for all at once, and then for halves to find a culprit.

        A difference is relative to 1 plus the gradient's norm.
        """
        rng = np.random.default_rng(0)
        point = {name: _widened(array) for name, array in (self._weights | feeds).items()}
        gradients = {name: _widened(results[name + SUFFIX]) for name in self._ports.wrt}
        for name, gradient in gradients.items():
            if gradient.shape != point[name].shape or not np.isfinite(gradient).all():
                return Difference(
                    np.inf, f"{name}{SUFFIX} is not finite, or not shaped like {name}"
                )
        norms = {name: 1 + float(np.linalg.norm(gradient)) for name, gradient in gradients.items()}
        directions = {name: rng.standard_normal(point[name].shape) / norms[name] for name in norms}

        def examine(names: Sequence[str]) -> Difference:
            claimed = sum(np.vdot(gradients[name], directions[name]) for name in names)
            gap = np.inf
            for step in np.array(_STEPS) * min(norms[name] for name in names):
                ahead, behind = (
                    self._run(point | {n: point[n] + shift * directions[n] for n in names})
                    for shift in (step, -step)
                )
                pairs = zip(self._ports.outputs, ahead, behind, strict=True)
                with np.errstate(invalid="ignore"):  # An infinity that stays put has not changed.
                    change = sum(
                        np.vdot(point[y + SUFFIX], np.where(a == b, 0, a - b)) for y, a, b in pairs
                    )
                if (gap := min(gap, abs(change / (2 * step) - claimed))) <= tolerance:
                    return Difference(float(gap))
            if len(names) == 1:
                return Difference(
                    float(gap), f"{names[0]}{SUFFIX} is {gap:.2g} from finite differences"
                )
            first = examine(names[: len(names) // 2])
            return first if first.problem else worst([first, examine(names[len(names) // 2 :])])

        try:
            return examine(self._ports.wrt)
        except Error as error:
            return Difference(np.inf, f"the model does not run in float64: {error}")

    def _run(self, point: Feeds) -> list[np.ndarray]:
        return self._backend.run(list(self._ports.outputs), point)


def _widened(array: Any) -> Any:
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return array.astype(np.float64) if is_float else array


def _in_float64(proto: onnx.ModelProto) -> ir.Model:
    model = without_functions(proto)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _SINGLE:
                value.const_value = ir.tensor(_widened(value.const_value.numpy()), name=value.name)
                value.dtype = ir.DataType.DOUBLE
    for value in (
        *model.graph.inputs,
        *model.graph.outputs,
        *(y for n in model.graph for y in n.outputs),
    ):
        if isinstance(value.type, ir.TensorType) and value.dtype in _SINGLE:
            value.type = ir.TensorType(ir.DataType.DOUBLE)
    for node in RecursiveGraphIterator(model.graph):
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value in _SINGLE:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.DOUBLE)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _SINGLE:
                node.attributes[name] = ir.AttrTensor(
                    name, ir.tensor(_widened(attribute.value.numpy()))
                )
            elif node.op_type == "Constant" and name in ("value_float", "value_floats"):
                del node.attributes[name]
                node.attributes["value"] = ir.AttrTensor(
                    "value", ir.tensor(np.array(attribute.value, np.float64))
                )
        if node.op_type == "GroupNormalization":
            node.attributes["stash_type"] = ir.AttrInt64("stash_type", ir.DataType.DOUBLE)
        if node.op_type == "ConstantOfShape" and not node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.zeros(1)))
    return model
