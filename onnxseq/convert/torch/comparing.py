"""Holds an exported model to what its module gave, on inputs of other sizes than the example's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.axes import Axes, Run, resized
from onnxseq.analysis.cases import LONGEST_CHECKED, Case
from onnxseq.analysis.examples import Sizes, Style
from onnxseq.analysis.inputs import remasked
from onnxseq.analysis.roles import markers_among
from onnxseq.checking.compare import Difference, Results
from onnxseq.checking.loop import Comparison
from onnxseq.checking.report import Check, failures
from onnxseq.model.signature import Fixed, Port, Signature, Tree
from onnxseq.runtime.feeds import Feeds

_STYLES: tuple[Style, ...] = ("shuffled", "sorted", "full")
_MISFIT = ""  # In place of an output's name: how the module's result is of another structure.


class Recording:
    """The cases that the module takes, and its results."""

    def __init__(self, run: Run, axes: Axes) -> None:
        self._run, self._axes = run, axes
        self.example = Case("the example", axes.example.feeds)
        self.results = {self.example: run(self.example.feeds)}
        self.sizes: dict[Case, Sizes] = {}
        # A query whose keys are all shut has no right result, and these cases have some.
        self._real: dict[Case, np.ndarray] = {}

    def add_usual(self) -> None:
        axes = self._axes
        self.add(axes.sizes, ["loose"])
        markers, mixed = axes.markers(), self.add(axes.sizes)
        left = remasked(markers, mixed.feeds, "left padding") if mixed else None
        odd = (
            self.add(axes.sizes, ["an empty row"]),
            left and self._record(left, "left padding", axes.sizes),
        )
        for marker in markers_among(markers)[:1]:
            self._real = {case: marker.real(case.feeds[marker.port.name]) for case in odd if case}
        shapes = [(1, 1, 0), (2, 2, 0), (7, 1, 3), (3, 0.5, 1), (3, 0, 2), (2, 0, 1), (1, 0, 1)]
        for batch, scale, more in shapes:
            sizes = resized(axes.sizes, axes.batch, batch)
            for group in axes.steps:
                sizes = resized(sizes, group, int(axes.sizes[group[0]] * scale) + more)
            if not self.add(sizes):
                for group in axes.groups:
                    self.add(resized(axes.sizes, group, sizes[group[0]]))
        pair = resized(axes.sizes, axes.batch, 2)
        for group in axes.steps:
            long = (n for n in (LONGEST_CHECKED >> k for k in range(5)) if n > axes.sizes[group[0]])
            any(self.add(resized(pair, group, size)) for size in long)
            if axes.steps[1:]:
                self.add(resized(axes.sizes, group, 2))

    def add(
        self,
        sizes: Sizes,
        styles: Sequence[Style] = _STYLES,
        wanted: Callable[[Feeds], bool] = lambda _: True,
    ) -> Case | None:
        """A case of these sizes, in the first style that the module takes."""
        for style in styles:
            feeds = self._axes.sample(sizes, style, seed=len(self.results))
            note = "" if style in _STYLES[:2] else style.replace("loose", "no full row")
            if wanted(feeds) and (case := self._record(feeds, note, sizes)):
                return case
        return None

    def failures(
        self, model: onnx.ModelProto, cases: Sequence[Case], zeroed: Collection[str] = ()
    ) -> dict[Case, Check]:
        """Zeros in `zeroed` outputs are passed over: `pack` has checked that they are padding."""
        outputs = Signature.of(model).outputs
        comparison = _Comparison(model, lambda case: dict(_flat(outputs, self.results[case])))
        comparison.zeroed, comparison.real = zeroed, self._real
        by_name = {case.name: case for case in cases}
        found: dict[Case, Check] = {}
        for check in failures(comparison.run(cases)):
            found.setdefault(by_name.get(check.case, self.example), check)
        return found

    def _record(self, feeds: Feeds, note: str, sizes: Sizes) -> Case | None:
        name = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        name += f" ({note})" if note else ""
        if known := next((case for case in self.results if case.name == name), None):
            return known
        with suppress(Exception):  # What the module refuses is not held against the model.
            results, case = self._run(feeds), Case(name, feeds, generated=True)
            self.results[case], self.sizes[case] = results, sizes
            return case
        return None


class _Comparison(Comparison):
    forgives_nan = True
    zeroed: Collection[str]
    real: Mapping[Case, np.ndarray]

    def differences(self, case: Case, got: Results, expected: Results) -> Iterator[Difference]:
        if _MISFIT in expected:
            return iter([Difference(np.inf, expected[_MISFIT])])
        fitted = {name: self._fitted(case, name, got[name], y) for name, y in expected.items()}
        return super().differences(case, got, fitted)

    def _fitted(self, case: Case, name: str, got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        # `squeeze()` also drops a batch of one, where a graph's ranks are fixed.
        if got.ndim != expected.ndim and got.squeeze().shape == expected.squeeze().shape:
            expected = expected.reshape(got.shape)
        if not expected.size:  # An empty list has no type.
            expected = expected.astype(got.dtype)
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return expected
        if case in self.real:
            expected = np.where(_spread(self.real[case], got.shape), expected, got)
        return np.where(got == 0, got, expected) if name in self.zeroed else expected


def _spread(real: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`real`, which is `[batch, steps]`, for an output with a result per step or per row."""
    batch, steps = real.shape
    if batch not in shape or batch == steps:
        return np.array(True)
    flags = np.ones(shape, bool)
    if steps in shape:
        np.moveaxis(flags, (shape.index(batch), shape.index(steps)), (0, 1))[~real] = False
    else:
        np.moveaxis(flags, shape.index(batch), 0)[~real.any(1)] = False
    return flags


def _joined(sequences: Any) -> np.ndarray:
    return np.concatenate([own for own in sequences if len(own)] or sequences)


def _flat(tree: Tree, result: Any) -> Iterator[tuple[str, Any]]:
    """The module's result, by the names of the file's outputs."""
    if isinstance(tree, Fixed):
        if type(result) is not type(tree.value) or result != tree.value:
            yield _MISFIT, "a result differs"
    elif isinstance(tree, Port):
        try:
            yield tree.name, _joined(result) if tree.ragged else np.asarray(result)
            if tree.ragged:
                yield tree.lengths, np.array([len(sequence) for sequence in result], np.int64)
        except (TypeError, ValueError):
            yield _MISFIT, f"{tree.name} is of another kind"
    elif isinstance(result, list) and len(result) == len(tree):
        for entry, item in zip(tree, result, strict=True):
            yield from _flat(entry, item)
    else:
        yield _MISFIT, f"a result has {len(tree)} entries, and the module's has not"
