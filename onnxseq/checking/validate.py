"""`validate`: every backend against the reference, and each sequence against itself alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases, with_generated
from onnxseq.analysis.inputs import remasked
from onnxseq.analysis.roles import markers_among
from onnxseq.autodiff.gradient_model import gradient_model
from onnxseq.checking.alone import compare_alone
from onnxseq.checking.compare import TOLERANCE, Results, compare, worst
from onnxseq.checking.gradients import FiniteDifferences, differenced, forward_part, random_gradient
from onnxseq.checking.loop import TRUTH, Comparison
from onnxseq.checking.precise import Precise
from onnxseq.checking.report import Check, Report, require
from onnxseq.checking.stops import Holding, has_stops, has_stops_in_subgraphs
from onnxseq.checking.tolerance import Tolerance
from onnxseq.errors import Error, InputError
from onnxseq.model.editor import exposing
from onnxseq.model.nodes import kind
from onnxseq.model.reading import ModelSource
from onnxseq.model.weight_store import WeightStore
from onnxseq.runtime.backends import native
from onnxseq.runtime.feeds import Feeds, sample_feeds
from onnxseq.runtime.gradient_io import SUFFIX, GradientPorts
from onnxseq.runtime.runner import Runner

_FROZEN = "A size may have been frozen in at export"
_NEEDS_LEFT = "the model needs its padding on the left: on the right, it reaches the result"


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
    with WeightStore() as store:
        return _validated(store.read(model), args, gradients=gradients, tolerance=tolerance)


def _validated(
    model: onnx.ModelProto, args: tuple[Any, ...] | Mapping[str, Any] | None, **options: Any
) -> Report:
    """The validator maps the store's files, so it must be gone when the store closes."""
    validator = validator_for(model, **options)
    return validator.run(validator.generated() if args is None else [validator.given(args)])


def validator_for(model: onnx.ModelProto, *, gradients: bool, **options: Any) -> Validator:
    if gradients and GradientPorts.of(model) is None:
        return Validator(gradient_model(model, None, and_inputs=True), forward=model, **options)
    return Validator(model, **options)


def verify(model: onnx.ModelProto, args: tuple[Any, ...] | None, truth: onnx.ModelProto) -> None:
    """Raises unless `model` does what `truth` does on the reference, on `args` and other shapes."""
    validator = Validator(model, truth=truth)
    given = [] if args is None else [validator.given(args)]
    require(validator.run(with_generated(given, validator.generated)), "the model")


class Validator(Comparison):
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
        super().__init__(model, self._reference_results, (), Tolerance(model, tolerance))
        self.backends = self._available() if backends is None else backends
        self.ports = GradientPorts.of(model)
        if self.ports is not None:
            forward = forward or forward_part(model, self.ports)
        self._forward = forward or truth or model
        self.cases = Cases(self._forward)
        self.signature, self.reference = self.cases.signature, Runner(truth or model, "reference")
        self.forgives_nan = not self.signature.built_here
        self._explain()

    def given(self, args: tuple[Any, ...] | Mapping[str, Any]) -> Case:
        calls = self.reference.gradients
        if calls is not None and isinstance(args, tuple) and len(args) > len(self.signature.inputs):
            return Case("given inputs", calls.flatten(args, {})[0])
        return Case("given inputs", sample_feeds(self.signature, args))

    def generated(self) -> list[Case]:
        return self.cases.usual()

    def rejection(self, case: Case, error: Error) -> Check:
        is_guess = case.generated and not self.signature.built_here
        if isinstance(error, InputError) or (is_guess and not self._takes_only_one(case)):
            return super().rejection(case, error)
        return Check(case.name, TRUTH, problem=f"{error}. {_FROZEN}")

    def checks_of_truth(self, case: Case, expected: Results) -> Iterator[Check]:
        problem = self._frozen_output(case.feeds, expected) or self._changed(case.feeds, expected)
        yield Check(case.name, TRUTH, problem=problem)
        if self.ports is not None and not has_stops_in_subgraphs(self._forward):
            found = self._finite_differences.check(case.feeds, expected, self.tolerance.base)
            yield Check(case.name, "finite differences", found.largest, found.problem)

    def further_checks(self, runner: Runner) -> Iterator[tuple[Case, Check]]:
        if self.ports is not None:
            return
        for case, refusal in self.refusals.items():
            yield case, _refuses_alike(case, refusal, runner)
        if runner.backend == self.backends[-1]:  # It stands for all, each held to the reference.
            yield from self._alone(runner)

    def is_degenerate(self, case: Case) -> bool:
        if self.signature.built_here and self.ports is None:
            return False
        return self._precise.disowns(case.feeds, self.expected[case], self.tolerance.widest)

    def locate(self, case: Case, backend: str) -> str | None:
        producers = {name: node for node in self.model.graph.node for name in node.output if name}
        exposed = exposing(self.model, producers)
        try:
            expected, got = (Runner(exposed, b).results(case.feeds) for b in (TRUTH, backend))
        except Error:
            return None
        for name, node in producers.items():
            if compare(name, got[name], expected[name], self.tolerance.widest).problem:
                return f"{node.name or name} ({kind(node)})"
        return "none, once every value is an output, so onnxruntime's optimisations are the cause"

    @cached_property
    def _precise(self) -> Precise:
        return Precise(differenced(self._forward, self.ports) if self.ports else self._forward)

    @cached_property
    def _finite_differences(self) -> FiniteDifferences:
        assert self.ports is not None
        forward = Holding(self._forward) if has_stops(self._forward) else self._precise
        return FiniteDifferences(forward, self.ports)

    @cached_property
    def _forward_reference(self) -> Runner:
        return self.reference if self.ports is None else Runner(self._forward, "reference")

    def _reference_results(self, case: Case) -> Results:
        """For a gradient model, it first adds the outputs' gradients that the case lacks."""
        outputs = self.ports.outputs if self.ports else ()
        if names := [y for y in outputs if y + SUFFIX not in case.feeds]:
            rng, results = np.random.default_rng(0), self._forward_reference.results(case.feeds)
            case.feeds.update({y + SUFFIX: random_gradient(rng, results[y]) for y in names})
        return self.reference.results(case.feeds)

    def _changed(self, feeds: Feeds, results: Results) -> str | None:
        """A gradient model restates some of its source's nodes, and must give what they gave."""
        if self.ports is None:
            return None
        own = {x.name: feeds[x.name] for x in self._forward.graph.input if x.name in feeds}
        source = self._forward_reference.results(own)
        found = (compare(y, results[y], source[y], self.tolerance.widest) for y in source)
        return worst(found).problem

    def _takes_only_one(self, case: Case) -> bool:
        """Whether the model takes a sequence and not two of it, which no bad guess explains."""
        steps = max((n for x in case.feeds.values() for n in np.shape(x)[:2]), default=0)
        ran = []
        for count in (1, 2):
            try:
                self._forward_reference.results(self.cases.batch([steps] * count))
            except Error:
                break
            ran.append(count)
        return ran == [1]

    def _alone(self, runner: Runner) -> Iterator[tuple[Case, Check]]:
        for case in self.expected:
            check = self._check_alone(runner, case.name, case.feeds)
            if check is not None and check.problem:
                check = self._check_padded_on_the_left(runner, case) or check
            if check is not None:
                yield case, check

    def _check_padded_on_the_left(self, runner: Runner, case: Case) -> Check | None:
        """The check, if it passes so, as it does for a model that pools its last position."""
        roles = self.cases.roles
        if not case.generated or any(role.padding is None for role in markers_among(roles)):
            return None
        feeds = remasked(roles, case.feeds, "left padding")
        check = None if feeds is None else self._check_alone(runner, case.name, feeds, True)
        if check is None or check.problem:
            return None
        if _NEEDS_LEFT not in self.notes:
            self.notes.append(_NEEDS_LEFT)
        return check

    def _check_alone(
        self, runner: Runner, name: str, feeds: Feeds, on_the_left: bool = False
    ) -> Check | None:
        try:
            together = runner.results(feeds)
        except Error:
            return None  # Its own check reports that.
        tolerance = max(self.tolerance.base, self.tolerance.rounding_spread)
        found = compare_alone(runner.results, self.cases, feeds, together, tolerance, on_the_left)
        if found is None:
            return None
        check = Check(name, "alone", found.largest)
        if found.problem and not (self.tolerance.by_batch and np.isfinite(found.largest)):
            return replace(check, problem=f"the result depends on the batch: {found.problem}")
        return check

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
                    f"{list(result.shape)}. {_FROZEN}"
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
        if self.ports is not None and has_stops_in_subgraphs(self._forward):
            notes.append("no finite differences, since a loop or a branch stops some gradients")
        if borrowed := getattr(self.reference.engine, "borrowed", None):
            names = ", ".join("::".join(filter(None, pair)) for pair in borrowed)
            notes.append(f"no reference exists for {names}, so unoptimised onnxruntime stands in")
        if self.signature.mixes_batch:
            notes.append("the model combines a batch's sequences by design, so none is run alone")
        for role in self.cases.roles:
            shape = role.port.shape
            if not self.signature.built_here and shape and all(isinstance(d, int) for d in shape):
                notes.append(f"every size of input {role.port.name}, {role.port}, is frozen in")


def _refuses_alike(case: Case, refusal: InputError, runner: Runner) -> Check:
    try:
        runner.results(case.feeds)
    except InputError:
        return Check(case.name, runner.backend, refused=True)
    except Error as error:
        return Check(case.name, runner.backend, problem=f"{error}, in place of: {refusal}")
    return Check(case.name, runner.backend, problem=f"it ran, though the reference says: {refusal}")
