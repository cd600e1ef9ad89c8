"""Holds a packed model to its source, and times the two."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.layout import Layout, factors
from onnxseq.analysis.padded_inputs import PaddedInputs
from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.checking.alone import compare_alone
from onnxseq.checking.compare import TOLERANCE, Difference, Results, compare, worst
from onnxseq.checking.timing import time_interleaved
from onnxseq.errors import CheckFailed, Error
from onnxseq.model.signature import LENGTHS_SUFFIX
from onnxseq.packing.packer import Packed
from onnxseq.runtime.backends import native
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.session import Session


@dataclass
class Findings:
    largest: float = 0.0
    batches: int = 0
    #: How far a dynamically quantised source is from itself in another batch.
    spread: float | None = None
    #: The outputs that were not zero at the padding, and now are.
    changed: set[str] = field(default_factory=set)


class Comparison:
    def __init__(self, source: onnx.ModelProto, packed: Packed, inputs: PaddedInputs) -> None:
        self.packed, self.inputs = packed, inputs
        self.quantised = quantises_by_batch(source)
        try:
            self.source = Session(source, "portable")
        except Error:  # onnxruntime has no recurrence with layout=1.
            self.source = Session(source, "reference")
        self.names = [output.name for output in source.graph.output]
        self.backends = ["portable", *["native"] * native.is_built()]

    def check(self, ragged: onnx.ModelProto | None = None) -> Findings:
        found, runs = Findings(), []
        for case in self.inputs.cases():
            try:
                runs.append((case, self._run(self.source, case.feeds)))
            except Error:
                if not case.generated:
                    raise
        if not runs:
            raise CheckFailed("the model refuses every generated input, so give it sample inputs")
        if self.quantised:
            found.spread = max(self._spread(case.feeds, truth) for case, truth in runs)
        # Two noisy results may lie on opposite sides of the truth.
        tolerance = max(TOLERANCE, 2 * (found.spread or 0))
        flags = sorted({real for _, real in self.packed.zeroed.values()})
        telling = onnx.ModelProto()
        telling.CopyFrom(self.packed.model)
        telling.graph.output.extend(onnx.ValueInfoProto(name=name) for name in flags)
        for backend in self.backends:
            session, unpadded = Session(telling, backend), ragged and Session(ragged, backend)
            for case, truth in runs:
                try:
                    got = self._run(session, case.feeds, flags)
                    differences = list(self._differences(got, truth, tolerance, found))
                    if unpadded:
                        differences += self._as_ragged(unpadded, case.feeds, got, tolerance)
                except Error as error:
                    differences = [Difference(np.inf, str(error))]
                if (difference := worst(differences)).problem:
                    raise CheckFailed(
                        f"the packed model failed its check, with {case.name} on the {backend} "
                        f"backend: {difference.problem}"
                    )
                found.largest = max(found.largest, difference.largest)
        found.batches = len(runs)
        return found

    def speed_ups(
        self, source: onnx.ModelProto, result: onnx.ModelProto, threads: int | None
    ) -> dict[str, float]:
        if self.source.backend == "reference":
            return {}
        sessions = {b: Session(result, b, threads) for b in self.backends}
        sessions["source"], batches = Session(source, "portable", threads), [self.inputs.typical()]
        runners: dict[str, Callable[[Any], Any]]
        runners = {name: functools.partial(s.run, None) for name, s in sessions.items()}
        try:
            seconds = time_interleaved({name: (run, batches) for name, run in runners.items()})
        except Error:
            return {}  # Sentences are too short for some models.
        return {backend: seconds["source"] / seconds[backend] for backend in self.backends}

    def _run(self, session: Session, feeds: Feeds, more: list[str] | None = None) -> Results:
        names = self.names + (more or [])
        return dict(zip(names, session.run(names, feeds), strict=True))

    def _spread(self, feeds: Feeds, truth: Results) -> float:
        run, inputs = functools.partial(self._run, self.source), self.inputs
        found = compare_alone(run, inputs.all, feeds, truth, TOLERANCE)
        return found.largest if found and np.isfinite(found.largest) else 0.0

    def _differences(
        self, got: Results, truth: Results, tolerance: float, found: Findings
    ) -> Iterator[Difference]:
        for name, expected in truth.items():
            result = got[name]
            if name in self.packed.zeroed and result.shape == expected.shape:
                layout, flags = self.packed.zeroed[name]
                real = _spread_over(got[flags], layout).reshape(expected.shape)
                if expected[~real].any():
                    found.changed.add(name)
                expected = np.where(real, expected, np.zeros_like(expected))
            if np.asarray(expected).dtype.kind == "f" and np.shape(result) == np.shape(expected):
                # A mask of -inf makes NaN of an empty row, which is nothing to reproduce.
                expected = np.where(np.isnan(expected), result, expected)
            yield compare(name, result, expected, tolerance)

    def _as_ragged(
        self, session: Session, feeds: Feeds, padded: Results, tolerance: float
    ) -> Iterator[Difference]:
        """Only a batch that is padded on the right, to its longest row, has a ragged twin."""
        marker, axes = self.packed.markers[0], self.packed.inputs
        assert marker is not None
        rows = {name: np.moveaxis(feeds[name], at, (0, 1)) for name, at in axes.items()}
        real = marker.real(feeds[marker.name], next(iter(rows.values())).shape[1])
        lengths = real.sum(1)
        if not np.array_equal(real, np.arange(lengths.max()) < lengths[:, np.newaxis]):
            return
        if not lengths.all():
            return  # What a model pools from an empty row depends on the filler.
        given = feeds | {name: x[real] for name, x in rows.items()}
        if marker.kind != "ids":
            del given[marker.name]
        given |= {name + LENGTHS_SUFFIX: lengths for name in rows if name in given}
        for name, result in self._run(session, given).items():
            expected, parts = padded[name], self.packed.outputs.get(name)
            if parts and result.ndim < expected.ndim:
                at = [[axis.symbols for axis in parts].index(symbol) for symbol in "BT"]
                expected = np.moveaxis(expected, at, (0, 1))[real]
            yield compare(f"ragged {name}", result, expected, tolerance)


def _spread_over(real: np.ndarray, layout: Layout) -> np.ndarray:
    parts, sizes = factors(layout), dict(zip("BT", real.shape, strict=True))
    real = real if parts.index("B") < parts.index("T") else real.T
    real = real.reshape([sizes.get(str(part), 1) for part in parts])
    return np.broadcast_to(real, [sizes[p] if isinstance(p, str) else p for p in parts])
