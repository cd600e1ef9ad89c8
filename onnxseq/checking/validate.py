"""`validate`: every backend against the reference, and each sequence against itself alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.inputs import Case, generate_cases
from onnxseq.analysis.roles import roles_of
from onnxseq.autodiff.gradient_model import gradient_model
from onnxseq.checking.alone import Results, compare_alone, has_empty_row
from onnxseq.checking.compare import TOLERANCE, compare, worst
from onnxseq.checking.gradients import FiniteDifferences, forward_part, random_gradient
from onnxseq.checking.locate import first_node_to_differ
from onnxseq.checking.report import Check, Report
from onnxseq.checking.rounding import RoundingSpread, rounds_steps
from onnxseq.errors import CheckFailed, Error, InputError
from onnxseq.model.protos import quantises_by_batch
from onnxseq.model.reading import ModelSource, read_model
from onnxseq.model.signature import Signature
from onnxseq.runtime.backends import native
from onnxseq.runtime.feeds import Feeds, sample_feeds
from onnxseq.runtime.gradient_io import SUFFIX, GradientPorts
from onnxseq.runtime.runner import Runner


def validate(
    model: ModelSource,
    args: tuple[Any, ...] | Mapping[str, Any] | None = None,
    *,
    tolerance: float = TOLERANCE,
    gradients: bool = False,
) -> Report:
    """Compares every backend with the reference, and each sequence alone with its batch.

    `args` are what a `Session` is called with, as a tuple or by name. Without them, inputs are
    generated. `tolerance` is absolute plus relative. The model need not be one of ours.
    `gradients` also differentiates it, by its weights and float inputs, and checks that against
    finite differences. A model that `grad` made is always checked so.
    """
    validator = validator_for(read_model(model), gradients=gradients, tolerance=tolerance)
    return validator.run(validator.generated() if args is None else [validator.given(args)])


def validator_for(model: onnx.ModelProto, *, gradients: bool, **options: Any) -> Validator:
    if gradients and GradientPorts.of(model) is None:
        return Validator(gradient_model(model, None, and_inputs=True), forward=model, **options)
    return Validator(model, **options)


def verify(model: onnx.ModelProto, args: tuple[Any, ...] | None, truth: onnx.ModelProto) -> None:
    """Raises unless `model` does what `truth` does on the reference, on `args` and other shapes."""
    validator = Validator(model, truth=truth)
    given = [] if args is None else [validator.given(args)]
    report = validator.run([*given, *validator.generated()])
    if not report.ok:
        raise CheckFailed("the model failed its check:", *str(report).splitlines())


class Validator:
    def __init__(
        self,
        model: onnx.ModelProto,
        *,
        truth: onnx.ModelProto | None = None,
        forward: onnx.ModelProto | None = None,
        backends: Sequence[str] | None = None,
        tolerance: float = TOLERANCE,
    ) -> None:
        """`truth` is what `model` should equal, and `forward` what it is the gradient model of."""
        if not (isinstance(tolerance, int | float) and 0 <= tolerance < np.inf):
            raise Error(f"expected a tolerance that is a number, not negative, got {tolerance!r}")
        self.model, self.tolerance = model, tolerance
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.ports = GradientPorts.of(model)
        if self.ports is not None:
            forward = forward or forward_part(model, self.ports)
            self.forward = Runner(forward, "reference")
            self.differences = FiniteDifferences(forward, self.ports)
        self.signature = Signature.of(forward or model)
        self.roles = roles_of(forward or truth or model, self.signature)
        self.outputs = [output.name for output in model.graph.output]
        self.reference = Runner(truth or model, "reference")
        self.sessions: dict[str, Runner] = {}
        for backend in self._available() if backends is None else backends:
            try:
                self.sessions[backend] = Runner(model, backend)
            except Error as error:
                self.checks.append(Check("loading", backend, problem=str(error)))
        self.quantised = quantises_by_batch(model)
        self.spread = 0.0
        rounds = rounds_steps(model) and "portable" in self.sessions
        self.rounding = RoundingSpread(model) if rounds else None
        self._explain()

    def given(self, args: tuple[Any, ...] | Mapping[str, Any]) -> Case:
        calls = self.reference.gradients
        if calls is not None and isinstance(args, tuple) and len(args) > len(self.signature.inputs):
            return Case("given inputs", calls.flatten(args, {})[0])
        return Case("given inputs", sample_feeds(self.signature, args))

    def generated(self) -> list[Case]:
        return generate_cases(self.signature, self.roles)

    def run(self, cases: Iterable[Case]) -> Report:
        checks = self.checks
        for case in cases:
            checks += self._check(case)
        if self.rounding:
            self.notes.append(
                "an int8 step may round either way, so results are held to what rounding every "
                f"step down would change, {self.rounding.largest:.2g}"
            )
        if all(check.refused for check in checks):
            problem = "the model refuses every generated input, so give it sample inputs"
            checks.append(Check("any input", "reference", problem=problem))
        return Report(checks, self.notes)

    def _check(self, case: Case) -> list[Check]:
        try:
            case = self._with_output_gradients(case)
            expected = self._runner(self.reference)(case.feeds)
        except InputError as refusal:
            if not case.may_be_refused:
                raise
            others = self._refusals(case, refusal) if self.ports is None else ()
            return [Check(case.name, "reference", refused=True), *others]
        except Error as error:
            hint = ". A batch size or length may have been frozen in at export"
            return [Check(case.name, "reference", problem=f"{error}{hint}")]
        if self.rounding:
            self.rounding.include(case.feeds)
        checks = [Check(case.name, "reference", problem=self._frozen_output(case.feeds, expected))]
        last = self._alone(case) if self.ports is None else self._differences(case, expected)
        tolerance = max(self.tolerance, self.spread)
        return [
            *checks,
            *(self._against(case, b, expected, tolerance) for b in self.sessions),
            *last,
        ]

    def _with_output_gradients(self, case: Case) -> Case:
        names = (
            [y for y in self.ports.outputs if y + SUFFIX not in case.feeds] if self.ports else []
        )
        if not names:
            return case
        rng, outputs = np.random.default_rng(0), self.forward.run(names, case.feeds)
        seeds = {
            name + SUFFIX: random_gradient(rng, y) for name, y in zip(names, outputs, strict=True)
        }
        return dataclasses.replace(case, feeds=case.feeds | seeds)

    def _differences(self, case: Case, expected: Results) -> list[Check]:
        is_nan = self.ports and any(np.isnan(expected[y]).any() for y in self.ports.outputs)
        if is_nan and has_empty_row(self.roles, case.feeds):
            return []  # A mean or a softmax over no steps has no gradient.
        found = self.differences.check(case.feeds, expected, self.tolerance)
        return [Check(case.name, "finite differences", found.largest, found.problem)]

    def _alone(self, case: Case) -> list[Check]:
        """The fastest backend stands for all here, since each is held to the reference."""
        run = self._runner([self.reference, *self.sessions.values()][-1])
        try:
            together = run(case.feeds)
        except Error:
            return []  # Its own check reports that.
        tolerance = max(self.tolerance, self.rounding.largest if self.rounding else 0)
        found = compare_alone(run, self.signature, self.roles, case.feeds, together, tolerance)
        if found is None:
            return []
        if self.quantised and np.isfinite(found.largest):
            self.spread = max(self.spread, found.largest)
            return [Check(case.name, "alone", found.largest)]
        problem = found.problem and f"the result depends on the batch: {found.problem}"
        return [Check(case.name, "alone", found.largest, problem)]

    def _against(self, case: Case, backend: str, expected: Results, tolerance: float) -> Check:
        try:
            got = self._runner(self.sessions[backend])(case.feeds)
        except Error as error:
            return Check(case.name, backend, problem=str(error))
        within = self.rounding.compare if self.rounding else compare
        found = worst(within(name, got[name], expected[name], tolerance) for name in self.outputs)
        located = any(check.node and check.backend == backend for check in self.checks)
        node = None
        if found.problem and not located:
            node = first_node_to_differ(self.model, backend, case.feeds, tolerance)
        return Check(case.name, backend, found.largest, found.problem, node)

    def _refusals(self, case: Case, refusal: InputError) -> Iterable[Check]:
        for backend, session in self.sessions.items():
            try:
                session.run(None, case.feeds)
            except InputError:
                yield Check(case.name, backend, refused=True)
            except Error as error:
                yield Check(case.name, backend, problem=f"{error}, in place of: {refusal}")
            else:
                yield Check(
                    case.name, backend, problem=f"it ran, though the reference says: {refusal}"
                )

    def _runner(self, session: Runner) -> Callable[[Feeds], Results]:
        return lambda feeds: dict(zip(self.outputs, session.run(self.outputs, feeds), strict=True))

    def _frozen_output(self, feeds: Feeds, results: Results) -> str | None:
        """An output that breaks its declared shape, which is how a frozen size often shows."""
        bound = {
            dim: size
            for port in self.signature.input_tensors
            for dim, size in zip(port.shape or (), np.shape(feeds[port.name]), strict=False)
            if isinstance(dim, str) and dim.isidentifier()
        }
        for name, result in results.items():
            port = self.signature.tensors.get(name)
            if port is None or port.shape is None or not isinstance(result, np.ndarray):
                continue
            sizes = [bound.get(dim) if isinstance(dim, str) else dim for dim in port.shape]
            if any(size not in (None, n) for size, n in zip(sizes, result.shape, strict=False)):
                return (
                    f"{name} is declared as {port}, which here is {sizes}, but came out as "
                    f"{list(result.shape)}. A size may have been frozen in at export"
                )
        return None

    def _available(self) -> list[str]:
        backends = ["portable"]
        if find_spec("onnxruntime_extensions"):
            backends.insert(0, "extensions")
        else:
            self.notes.append("extensions is not checked: onnxruntime-extensions is missing")
        try:
            native.kernels()
        except Error as error:
            if native.is_built():
                raise
            self.notes.append(f"native is not checked: {error}")
            return backends
        return [*backends, "native"]

    def _explain(self) -> None:
        notes = self.notes
        if borrowed := getattr(self.reference.engine, "borrowed", None):
            names = ", ".join("::".join(filter(None, kind)) for kind in borrowed)
            notes.append(f"no reference exists for {names}, so unoptimised onnxruntime stands in")
        if self.signature.mixes_batch:
            notes.append("the model combines a batch's sequences by design, so none is run alone")
        if self.quantised:
            notes.append(
                "dynamic quantisation makes a result depend on its batch, so the backends are "
                "held to the spread under `alone`"
            )
        for role in self.roles:
            shape = role.port.shape
            if not self.signature.built_here and shape and all(isinstance(d, int) for d in shape):
                notes.append(f"every size of input {role.port.name}, {role.port}, is frozen in")
