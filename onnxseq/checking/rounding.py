"""How far apart two right implementations of an int8 recurrence can be.

A state that differs in its last bit may round to the next integer, and the recurrence carries that
on. So backends are held to the effect of rounding every step down, in place of to the nearest.
A label near a tie tips in only one direction, so for labels the steps are also rounded up.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx

from onnxseq.checking.compare import TOLERANCE, Difference, compare
from onnxseq.errors import Error
from onnxseq.model.protos import all_nodes
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.session import Session


def rounds_steps(model: onnx.ModelProto) -> bool:
    return any(map(_is_rounding, all_nodes(model)))


class RoundingSpread:
    def __init__(self, model: onnx.ModelProto, batches: Iterable[Feeds] = ()) -> None:
        self._model = model
        self._sessions = Session(model, "portable"), _rounding_by("Floor", model)
        #: By output: the largest gap of floats, or how many entries of another type changed.
        self._by_output = dict.fromkeys((output.name for output in model.graph.output), 0.0)
        self.largest = 0.0  # of any float output
        for feeds in batches:
            self.include(feeds)

    def include(self, feeds: Feeds) -> None:
        with suppress(Error):  # The caller's own check reports it.
            results = [session.run(None, feeds) for session in self._sessions]
            for name, nearest, down in zip(self._by_output, *results, strict=True):
                gap = _gap(nearest, down)
                if not _is_float(nearest):
                    gap = max(gap, _gap(nearest, self._upwards.run([name], feeds)[0]))
                if np.isfinite(gap):
                    self._by_output[name] = max(self._by_output[name], gap)
                    self.largest = max(self.largest, gap * _is_float(nearest))

    @cached_property
    def _upwards(self) -> Session:
        return _rounding_by("Ceil", self._model)

    def compare(
        self, name: str, got: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE
    ) -> Difference:
        found = compare(name, got, expected, tolerance)
        if found.problem and _gap(got, expected) <= self._by_output[name]:
            return Difference(found.largest if _is_float(expected) else 0.0)
        return found


def _rounding_by(op_type: str, model: onnx.ModelProto) -> Session:
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    for node in filter(_is_rounding, all_nodes(changed)):
        node.op_type = op_type
    return Session(changed, "portable")


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    if _is_float(a) or _is_float(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return compare("", a, b).largest
    return float(np.count_nonzero(a != b))


def _is_float(array: object) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind == "f"


def _is_rounding(node: onnx.NodeProto) -> bool:
    """A body's values are named after its operator, and keep their names when it is inlined."""
    return node.op_type == "Round" and node.output[0].startswith(("LSTMInt8~", "GRUInt8~"))
