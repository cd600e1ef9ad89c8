"""The one loop that holds a model to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxseq.analysis.cases import Case
from onnxseq.checking.compare import Difference, Results, worst
from onnxseq.checking.progress import QUIET, Progress
from onnxseq.checking.report import Check, Report
from onnxseq.checking.tolerance import Tolerance
from onnxseq.errors import Error, InputError
from onnxseq.model.weight_store import is_large
from onnxseq.runtime.backends import native
from onnxseq.runtime.runner import Runner

#: The right results of a case, by output. It raises an `Error` for a case that it does not take.
Truth = Callable[[Case], Results]
TRUTH = "reference"  # its column in the report


def serving_backends() -> list[str]:
    return ["portable", *["native"] * native.is_built()]


def truth_of(model: onnx.ModelProto, backend: str) -> Truth:
    runner = Runner(model, backend)
    return lambda case: runner.results(case.feeds)


class Comparison:
    """Runs the cases on the truth, and then on one backend at a time, which bounds the memory.

    A large model is run once. A subclass may change what is expected, and add checks of its own.
    """

    #: Whether a NaN in the truth asks for nothing. A mask of -inf makes one of an empty row.
    forgives_nan = False
    truth_name = "the reference"  # for the progress line

    def __init__(
        self,
        model: onnx.ModelProto,
        truth: Truth,
        backends: Sequence[str] | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.model, self.truth = model, truth
        self.backends = serving_backends() if backends is None else backends
        self.tolerance = tolerance or Tolerance(model)
        self.notes: list[str] = []
        #: Every check, the truth of each case, and those that a layer refused.
        self.checks: list[Check] = []
        self.expected: dict[Case, Results] = {}
        self.refusals: dict[Case, InputError] = {}
        self._doubts: list[str] = []

    def run(self, cases: Sequence[Case], progress: Progress = QUIET) -> Report:
        for case in progress.over(cases, f"running {self.truth_name}"):
            self._ask_truth(case)
        if is_large(self.model):
            del self.truth  # It may hold a session, and so all the weights.
        measured = progress.over(list(self.expected), "measuring the model's own rounding")
        self.tolerance.measure(case.feeds for case in measured)
        for backend in self.backends:
            progress.stage(f"checking on {backend}")
            try:
                runner = Runner(self.model, backend)
            except Error as error:
                self.checks.append(Check("loading", backend, problem=str(error)))
                continue
            for case in progress.over(list(self.expected), f"checking on {backend}"):
                self._add(case, self._against(case, runner))
            for case, check in self.further_checks(runner):
                self._add(case, check)
            del runner
        return self._report()

    def differences(self, case: Case, got: Results, expected: Results) -> Iterator[Difference]:
        for name, wanted in expected.items():
            if self.forgives_nan and _is_float(wanted) and np.shape(got[name]) == wanted.shape:
                wanted = np.where(np.isnan(wanted), got[name], wanted)
            yield self.tolerance.compare(name, got[name], wanted)

    def rejection(self, case: Case, error: Error) -> Check:
        """What it means that the truth does not take a case."""
        if not case.generated:
            raise error
        if isinstance(error, InputError):
            self.refusals[case] = error
            return Check(case.name, TRUTH, refused=True)
        self._doubt(case, str(error).replace("the model failed", "the model stops"))
        return Check(case.name, TRUTH, unchecked=True)

    def checks_of_truth(self, case: Case, expected: Results) -> Iterator[Check]:
        yield Check(case.name, TRUTH)

    def further_checks(self, runner: Runner) -> Iterable[tuple[Case, Check]]:
        return ()

    def is_degenerate(self, case: Case) -> bool:
        """Whether the truth itself is not to be relied on. Asked of generated cases that differ."""
        return False

    def locate(self, case: Case, backend: str) -> str | None:
        """The first node to differ."""
        return None

    def _ask_truth(self, case: Case) -> None:
        try:
            expected = self.truth(case)
        except Error as error:
            self.checks.append(self.rejection(case, error))
            if case.instead is not None:
                self._ask_truth(case.instead)
            return
        numbers = [y for y in expected.values() if _is_float(y) and y.size]
        if case.generated and numbers and all(np.isnan(y).all() for y in numbers):
            self.checks.append(Check(case.name, TRUTH, unchecked=True))
            self._doubt(case, "every result is NaN")
            return
        self.expected[case] = expected
        for check in self.checks_of_truth(case, expected):
            self._add(case, check)

    def _against(self, case: Case, runner: Runner) -> Check:
        try:
            found = worst(self.differences(case, runner.results(case.feeds), self.expected[case]))
        except Error as error:
            return Check(case.name, runner.backend, problem=str(error))
        return Check(case.name, runner.backend, found.largest, found.problem)

    def _add(self, case: Case, check: Check) -> None:
        if check.problem and check.difference is not None:
            if case.generated and self.is_degenerate(case):
                check = Check(check.case, check.backend, unchecked=True)
                self._doubt(case, "the model's own results are NaN, or lost in float32's rounding")
            elif check.backend in self.backends and not any(c.node for c in self.checks):
                check = replace(check, node=self.locate(case, check.backend))
        self.checks.append(check)

    def _doubt(self, case: Case, reason: str) -> None:
        self._doubts.append(f"on {case.name}, {reason}")

    def _report(self) -> Report:
        doubted = {check.case for check in self.checks if check.unchecked}
        is_checked = any(case.name not in doubted for case in self.expected)
        notes = [*self.notes, *self.tolerance.notes()]
        if is_checked and self._doubts:
            notes.append(f"could not check every case, so give sample inputs: {self._doubts[0]}")
        elif not is_checked and not any(check.problem for check in self.checks):
            cause = "the model refuses every generated input"
            if self._doubts:
                cause = f"{self._doubts[0]}. A size may also have been frozen in at export"
            problem = f"could not check, give sample inputs: {cause}"
            self.checks.append(Check("any input", TRUTH, problem=problem, unchecked=True))
        return Report(self.checks, notes)


def _is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"
