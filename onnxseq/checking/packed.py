"""Holds a packed model, and its ragged form, to the source."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from onnxseq.analysis.cases import Case
from onnxseq.analysis.layout import Layout, factors
from onnxseq.checking.compare import Difference, Results
from onnxseq.checking.loop import Comparison, Truth, truth_of
from onnxseq.checking.precise import Precise
from onnxseq.checking.progress import QUIET, Progress
from onnxseq.checking.report import require
from onnxseq.checking.tolerance import Tolerance
from onnxseq.errors import Error
from onnxseq.model.editor import exposing
from onnxseq.model.signature import LENGTHS_SUFFIX
from onnxseq.packing.packer import Packed, Zeroed
from onnxseq.packing.ragged import RaggedPorts


def truth_of_source(source: onnx.ModelProto) -> Truth:
    try:
        return truth_of(source, "portable")
    except Error:  # onnxruntime has no recurrence with layout=1.
        return truth_of(source, "reference")


class PackedComparison(Comparison):
    """At the padding, which the inputs mark and not the packed model, an output may be zero."""

    forgives_nan = True
    truth_name = "the source"

    def __init__(self, source: onnx.ModelProto, packed: Packed) -> None:
        flags = [
            entry.flags for entry in packed.zeroed.values() if entry.flags and not entry.markers
        ]
        model = exposing(packed.model, flags) if flags else packed.model
        super().__init__(model, truth_of_source(source), tolerance=Tolerance(source, sides=2))
        self._source, self._zeroed = source, packed.zeroed
        #: The outputs that were not zero at the padding, and now are.
        self.changed: set[str] = set()

    def differences(self, case: Case, got: Results, expected: Results) -> Iterator[Difference]:
        expected = dict(expected)
        for name, entry in self._zeroed.items():
            if (shape := got[name].shape) == expected[name].shape:
                is_zeroed = ~_real(entry, case, got, shape) & (got[name] == 0)
                if expected[name][is_zeroed].any():
                    self.changed.add(name)
                expected[name] = np.where(is_zeroed, got[name], expected[name])
        return super().differences(case, got, expected)

    def is_degenerate(self, case: Case) -> bool:
        """A row without keys is a case that must be right, however float32 treats it."""
        truth, tolerance = self.expected[case], self.tolerance
        if tolerance.is_quantised or case.name in ("an empty row", "lengths 0 and 1"):
            return False
        return Precise(self._source).disowns(case.feeds, truth, tolerance.base)


def check_ragged(
    model: onnx.ModelProto, ports: RaggedPorts, padded: Comparison, progress: Progress = QUIET
) -> None:
    """Only a batch that is padded on the right, to its longest row, has a ragged twin."""
    twins, marker, tolerance = {}, ports.marker.port.name, padded.tolerance
    for case, truth in padded.expected.items():
        rows = {
            name: np.moveaxis(case.feeds[name], at, (0, 1)) for name, at in ports.inputs.items()
        }
        real = ports.marker.real(case.feeds[marker], next(iter(rows.values())).shape[1])
        lengths, is_soft = real.sum(1), len(np.unique(case.feeds[marker])) > 2
        if not np.array_equal(real, np.arange(lengths.max()) < lengths[:, np.newaxis]):
            continue
        # What a model pools from an empty row depends on the filler.
        if not lengths.all() or (is_soft and ports.marker.kind == "mask"):
            continue
        feeds = {name: x for name, x in case.feeds.items() if name != marker}
        for name, x in rows.items():
            feeds |= {name: x[real], name + LENGTHS_SUFFIX: lengths}
        steps = {y: np.moveaxis(truth[y], at, (0, 1))[real] for y, (at, _) in ports.outputs.items()}
        twins[Case(case.name, feeds)] = truth | steps
    tolerance.is_settled = True  # It was measured on the source.
    comparison = Comparison(model, twins.__getitem__, tolerance=tolerance)
    comparison.truth_name = "the padded model"
    require(comparison.run(list(twins), progress), "the ragged model")


def _real(entry: Zeroed, case: Case, got: Results, shape: tuple[int, ...]) -> np.ndarray:
    if not entry.layout:  # The branches of an If differ in it, and each had a check of its own.
        return np.zeros(shape, bool)
    batch, steps = _grid(entry.layout, shape, case, entry, got)
    marked = [role.real(case.feeds[role.port.name], steps) for role in entry.markers]
    if entry.has_cache:
        marked = [
            np.pad(x, [(0, 0), (steps, 0)], constant_values=True)[:, x.shape[1] :] for x in marked
        ]
    if any(flags.shape != (batch, steps) for flags in marked):
        return np.ones(shape, bool)
    return _spread_over(np.any(marked or [got[entry.flags]], axis=0), entry.layout).reshape(shape)


def _grid(
    layout: Layout, shape: tuple[int, ...], case: Case, entry: Zeroed, got: Results
) -> tuple[int, int]:
    """The batch and the steps of an output, which may share an axis."""
    role = next(iter(entry.markers), None)
    batch = len(got[entry.flags] if role is None else role.real(case.feeds[role.port.name]))
    features = np.prod([part for part in factors(layout) if isinstance(part, int)], dtype=int)
    return batch, int(np.prod(shape)) // max(batch * int(features), 1)


def _spread_over(real: np.ndarray, layout: Layout) -> np.ndarray:
    parts, sizes = factors(layout), dict(zip("BT", real.shape, strict=True))
    real = real if parts.index("B") < parts.index("T") else real.T
    real = real.reshape([sizes.get(str(part), 1) for part in parts])
    return np.broadcast_to(real, [sizes[p] if isinstance(p, str) else p for p in parts])
