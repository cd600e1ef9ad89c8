"""Checks gradients against central differences of the forward model, in float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxseq.autodiff.fused import FUSED, spell_out_fused
from onnxseq.autodiff.prepare import prepare
from onnxseq.autodiff.stored_elsewhere import with_weights_gathered
from onnxseq.checking.compare import Difference, worst
from onnxseq.checking.precise import Precise, widened
from onnxseq.checking.stops import Holding
from onnxseq.errors import Error
from onnxseq.model.nodes import kind
from onnxseq.model.protos import walk
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.gradient_io import METADATA_KEY, SUFFIX, GradientPorts

# A step can straddle a kink, such as relu's, and a smaller one then steps past the trouble.
_STEPS = (1e-7, 1e-9, 1e-5)


def forward_part(model: onnx.ModelProto, ports: GradientPorts) -> onnx.ModelProto:
    """A gradient model without what `grad` added."""
    forward = ir.from_proto(model)
    graph, (given, returned) = forward.graph, ({name + SUFFIX for name in side} for side in ports)
    graph.outputs[:] = [y for y in graph.outputs if y.name not in returned]
    RemoveUnusedNodesPass()(forward)
    graph.inputs[:] = [x for x in graph.inputs if x.name not in given]
    del forward.metadata_props[METADATA_KEY]
    return ir.to_proto(forward)


def differenced(forward: onnx.ModelProto, ports: GradientPorts) -> onnx.ModelProto:
    """With each of `wrt` as an input or initializer, and no fused node, which takes no float64."""
    forward = with_weights_gathered(forward, ports.wrt)
    if not any(kind(node) in FUSED for node in walk(forward.graph.node)):
        return forward
    model = prepare(forward)
    spell_out_fused(model, model.graph)
    return ir.to_proto(model)


def random_gradient(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    """Of norm 1, so that gradients, and their rounding, do not grow with the batch.

    It is less where `y` is as huge as a mask's fill, whose rounding would drown all differences.
    """
    weights = np.nan_to_num(1e4 / np.maximum(np.abs(y), 1e4))
    return np.asarray(weights * rng.standard_normal(y.shape) / max(y.size, 1) ** 0.5, y.dtype)


class FiniteDifferences:
    def __init__(self, forward: Precise, ports: GradientPorts) -> None:
        self._forward, self._ports = forward, ports
        self._weights = {n: w.numpy() for n, w in forward.weights.items() if n in ports.wrt}

    def check(self, feeds: Feeds, results: Mapping[str, Any], tolerance: float) -> Difference:
        """Along one random direction for all at once, and then for halves to find a culprit.

        A difference is relative to 1 plus the gradient's norm.
        """
        rng = np.random.default_rng(0)
        point = {name: widened(array) for name, array in (self._weights | feeds).items()}
        if isinstance(self._forward, Holding):
            point |= self._forward.held_at(point)
        gradients = {name: widened(results[name + SUFFIX]) for name in self._ports.wrt}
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
        results = self._forward.results(point)
        return [results[name] for name in self._ports.outputs]
