"""Runs PyTorch's exporter on a module, with our stand-ins in place."""

from __future__ import annotations

import logging
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from onnxseq.analysis.axes import Axes
from onnxseq.analysis.examples import Sizes
from onnxseq.convert.torch import formulas, internals, user_code
from onnxseq.convert.torch.arguments import Call, Names, read_result
from onnxseq.convert.torch.collapsing import Collapsing
from onnxseq.convert.torch.ctc_crf import summing_paths
from onnxseq.convert.torch.detaching import mark_stops, noting_no_grad
from onnxseq.convert.torch.dropouts import Dropouts
from onnxseq.convert.torch.formulas import Formula, formula
from onnxseq.convert.torch.internals import Assumption
from onnxseq.convert.torch.limits import Limit, each_name, size_name, sizes_of
from onnxseq.convert.torch.loop_syntax import Place
from onnxseq.convert.torch.loops.tracing import Loops, Plan
from onnxseq.convert.torch.loops.whiles import Whiles
from onnxseq.convert.torch.packed import Sequences
from onnxseq.convert.torch.python_values import symbolic_values
from onnxseq.errors import Error
from onnxseq.graph.building import OPSET
from onnxseq.model.signature import Tree
from onnxseq.runtime.feeds import Feeds

WEIGHT_PREFIX = "module."
_INSTEAD_OF_LOOPS = (
    "Write a loop over time as `for t in range(steps)`, with no `break`, and `append` its results. "
    "In place of a loop over the batch, use a mask, gather, pad_sequence or unpad_sequence"
)


@dataclass
class Trace:
    program: torch.export.ExportedProgram = field(init=False)
    outputs: Tree = ()
    output_names: list[str] = field(default_factory=list)
    names: dict[Any, str] = field(default_factory=dict)  # of the symbols of the inputs' sizes
    assumptions: list[Assumption] = field(default_factory=list)
    calls: dict[str, str | None] = field(default_factory=dict)  # each function's first line
    branches: list[str] = field(default_factory=list)  # lines that ask for the longest sequence
    ties: dict[str, str] = field(default_factory=dict)  # the size that those compare it with
    loops: list[str] = field(default_factory=list)  # lines that go through a list of sequences
    repeats: list[str] = field(default_factory=list)  # the line of each loop that is a `Loop`
    limits: list[Limit] = field(default_factory=list)  # that those set
    node_lines: dict[str, str] = field(default_factory=dict)  # by the nodes' names in the file


class Tracer:
    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        axes: Axes,
        namespaces: Sequence[dict[str, Any]],
        reset: Callable[[], None],
        dropouts: Dropouts,
        collapses: Collection[Place],
    ) -> None:
        self.collapses = collapses
        self.module, self.call, self.axes, self.namespaces = module, call, axes, namespaces
        self.dropouts, self._reset, self._is_oblivious = dropouts, reset, True
        self.plans: dict[Hashable, Plan] = {}
        self.strides: dict[str, int | None] = {}

    def trace(self, other: Sizes | None = None, is_full: bool = False) -> Trace:
        """At the usual sizes, or at `other` ones, which the module may then take to be fixed.

        Where it asks whether the longest sequence fills its axis, the answer is `is_full`.
        """
        feeds, validations = self.axes.sample(other or self.axes.sizes), _Validations()
        tensors = tuple(torch.tensor(array) for array in feeds.values())
        shapes = self._dynamic(torch.export.Dim.AUTO if other else torch.export.Dim.DYNAMIC)
        while True:
            attempt = _Attempt(self, validations, is_main=other is None, is_full=is_full)
            try:
                with _quiet(), internals.size_oblivious(self._is_oblivious), attempt.watching():
                    attempt.trace.program = torch.export.export(
                        _Traced(self.module, attempt.forward),
                        tensors,
                        dynamic_shapes=(shapes,),
                        strict=False,
                    )
                attempt.finish(feeds)
                mark_stops(attempt.trace.program)
                return attempt.trace
            except Exception as error:
                if attempt.loops.is_revised:
                    validations.asked = 0
                    continue
                if user_code.raised(error) and validations.try_other():
                    continue
                # Knowing that no size is 0 or 1, PyTorch can work out more shapes.
                if other or attempt.frozen or not self._is_oblivious:
                    raise attempt.frozen or Error(_explain(error)) from error
                self._is_oblivious, validations = False, _Validations()
            finally:
                self._reset()

    def translate(self, trace: Trace) -> ir.Model:
        """PyTorch rewrites some operators first, and may assume more for that."""
        trace.program.example_inputs = None  # Or it tests its assumptions, which narrows them.
        try:
            with _quiet(), internals.watching_assumptions(trace.names, trace.assumptions.append):
                exported = torch.onnx.export(
                    trace.program, opset_version=OPSET, optimize=False, verbose=False
                )
        except Exception as error:
            raise Error(_untranslated(error, trace)) from error
        assert exported is not None
        return exported.model

    def _dynamic(self, dim: Any) -> tuple[dict[int, Any], ...]:
        shapes = []
        for i, port in enumerate(self.call.ports):
            free = [axis for k, axis in self.axes.symbols() if k == i and axis >= 0]
            shapes.append({max(axis - port.ragged, 0): dim for axis in free})
            if port.ragged:
                shapes.append({0: dim} if 0 in free else {})
        return tuple(shapes)


class _Traced(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, run: Any) -> None:
        super().__init__()
        self.module, self.run = module, run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(self.module, tensors)


class _FirstCalls(TorchFunctionMode):
    def __init__(self, lines: dict[str, str | None]) -> None:
        super().__init__()
        self.lines = lines

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        internals.note_line(line := user_code.current_line())
        self.lines.setdefault(getattr(func, "__name__", ""), line)
        return func(*args, **kwargs or {})


class _Validations:
    """A module's checks of its inputs' values are left out, by finding the outcomes that pass."""

    def __init__(self) -> None:
        self.outcomes: list[bool] = []
        self.asked = 0

    def next_outcome(self) -> bool:
        if self.asked == len(self.outcomes):
            self.outcomes.append(True)
        self.asked += 1
        return self.outcomes[self.asked - 1]

    def try_other(self) -> bool:
        """After a failed trace, turns the last outcome that has not been turned yet."""
        while self.outcomes and not self.outcomes[-1]:
            self.outcomes.pop()
        if self.outcomes:
            self.outcomes[-1], self.asked = False, 0
        return bool(self.outcomes)


class _Attempt:
    """One run of the module on symbolic sizes."""

    def __init__(
        self, tracer: Tracer, validations: _Validations, *, is_main: bool, is_full: bool
    ) -> None:
        self.tracer, self.validations = tracer, validations
        self.is_main, self.is_full = is_main, is_full
        self.trace, self.sequences = Trace(), Sequences()
        self.loops = Loops(tracer.plans)
        self.whiles = Whiles(self.loops, tracer.strides)
        self.frozen: Error | None = None  # kept, since PyTorch may wrap or swallow it
        # A list of sequences is traced as one, so what seems the size of each is their total.
        ragged = (port for port in tracer.call.ports if port.ragged)
        self.each = {size_name(port.name, 0): each_name(port.lengths) for port in ragged}

    def watching(self) -> Any:
        return internals.watching_assumptions(self.trace.names, self._note, self._decide)

    def forward(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        call, trace, sequences = self.tracer.call, self.trace, self.sequences
        for name, x in zip(call.example, tensors, strict=True):
            for axis, size in enumerate(x.shape):
                trace.names.setdefault(internals.symbol_of(size), size_name(name, axis))
        flat, arguments = (x.clone() for x in tensors), []
        for given in call.inputs:
            argument: Any = next(flat)
            if given.port.ragged:
                argument = _watched(sequences.as_list(argument, next(flat)), trace.loops)
            if given.form.startswith("packed"):
                argument = sequences.pack_sequence(argument, given.form == "packed sorted")
            arguments.append(argument)
        collapsing = Collapsing(sequences, self.tracer.collapses, trace.loops)
        with (
            sequences.standing_in(),
            symbolic_values(sequences, self.loops, self.tracer.namespaces),
            internals.scanning_with(self.loops.scan),
            self.whiles.answering(),
            summing_paths(module, sequences),
            collapsing.standing_in(self.tracer.namespaces),
            noting_no_grad(),
            self.tracer.dropouts.turned_on(sequences),
            _FirstCalls(trace.calls),
        ):
            returned = call.apply(module, arguments)
        self.loops.finish(returned)
        trace.repeats = self.loops.lines
        trace.limits = [x for count, plan in self.loops.least if (x := self._least(count, plan))]
        trace.outputs, named = read_result(returned, Names(call.names.taken), sequences.as_batch)
        if not named:
            raise Error("it returns no tensor")
        trace.output_names = list(named)
        return tuple(named.values())

    def finish(self, feeds: Feeds) -> None:
        """`min(len(s), 500)` asks nothing of the trace, and yet is wrong for a larger total."""
        if self.frozen:
            raise self.frozen
        nodes, sizes = self.trace.program.graph.nodes if self.trace.loops else (), sizes_of(feeds)
        for node in (n for n in nodes if n.target in (torch.sym_min, torch.sym_max)):
            term = internals.term_of(node.meta["val"], self.trace.names)
            names = formulas.names_in(term)
            if isinstance(term, Formula) and names & self.each.keys() and names <= sizes.keys():
                a, b = sorted(term.operands, key=lambda x: float(formulas.evaluate(x, sizes)))
                both = formula("LessOrEqual", a, b), formula("Greater", a, b)
                self._note(Assumption(*both, "module", self.trace.loops[0]))

    def _least(self, count: Any, plan: Plan) -> Limit | None:
        """Rounds that run before a `Loop` always run. Its own check covers the other cases."""
        term = internals.term_of(count, self.trace.names)
        is_known = formulas.names_in(term) <= {*self.trace.names.values()}
        if not (is_known and formulas.is_computable(term)):
            return None
        only_empty = plan.peeled == 1 and isinstance(term, str)
        expected = formula("GreaterOrEqual", term, plan.peeled)
        return Limit(expected, place=None if only_empty else plan.line)

    def _note(self, assumption: Assumption) -> None:
        place = assumption.place or user_code.current_line()
        has_asked = any(earlier.place == place for earlier in self.trace.assumptions)
        if self.is_main and assumption.origin == "module" and has_asked:
            self.whiles.take_on()
        if assumption.freezes and (self.is_main or assumption.is_number):
            self.frozen = self.frozen or Error(
                f"{place or 'it'} needs a batch size or length as a Python number, so the model "
                f"would be right for one size only. {_INSTEAD_OF_LOOPS}"
            )
            raise self.frozen  # at once, since unrolling a loop is slow
        assumption = replace(assumption, place=place)
        each = formulas.renamed(assumption.condition, self.each)
        if not self.trace.loops or assumption.origin != "module" or each == assumption.condition:
            self.trace.assumptions.append(assumption)
        elif not user_code.in_validation():
            total = replace(assumption, is_per_sequence=True)
            self.trace.assumptions += [replace(total, condition=each), total]

    def _decide(self, condition: Any) -> bool | None:
        if user_code.in_validation():
            return self.validations.next_outcome()
        self.loops.refuse_branch(condition)
        self.whiles.take_on()
        # Padding again up to the input's length also works where nothing is missing.
        pair = internals.compared_sizes(condition, self.sequences.longest, self.trace.names)
        if pair is None:
            return None
        longest, axis = pair
        self.trace.branches += filter(None, [user_code.current_line()])
        self.trace.ties[str(longest)] = self.trace.names[axis]
        return bool(condition.subs({longest: 2 if self.is_full else 1, axis: 2}))


def _watched(sequences: list[torch.Tensor], lines: list[str]) -> list[torch.Tensor]:
    """The same list, which notes the lines that take it apart."""

    class Watched(list[torch.Tensor]):
        def __iter__(self) -> Iterator[torch.Tensor]:
            lines.extend(filter(None, [user_code.calling_line()]))
            return super().__iter__()

        def __getitem__(self, index: Any) -> Any:
            lines.extend(filter(None, [user_code.calling_line()]))
            return super().__getitem__(index)

    return Watched(sequences)


def _explain(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    place = user_code.line_of(error) or "it"
    if internals.depends_on_data(error):
        return (
            f"{place} branches or loops in Python on a tensor's values, which a graph cannot. "
            f"In place of a branch, use torch.where or a mask. {_INSTEAD_OF_LOOPS}"
        )
    return f"{place} cannot be traced: {headline(error)}. Use tensor operations only"


def _untranslated(error: BaseException, result: Trace) -> str:
    outermost = error
    while error.__cause__ is not None:
        error = error.__cause__
    if not (found := re.search(r"op='\w+\._?(\w+)'", str(error))):
        return f"PyTorch cannot translate {_failed_line(outermost, result)}: {headline(error)}"
    lines = (line for name, line in result.calls.items() if name.endswith(found[1]))
    place = result.calls.get(found[1]) or next(lines, None) or "it"
    return f"{place} uses {found[1]}, which has no ONNX form. Write it with other operations"


def _failed_line(error: BaseException, result: Trace) -> str:
    """PyTorch's messages quote the node that was being worked on, with its line or its operator."""
    text = "".join(traceback.format_exception(error))
    named = re.findall(r"target=torch\.ops\.aten\._?(\w+)", text)
    return internals.line_in(text) or next(filter(None, map(result.calls.get, named)), "it")


def headline(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first[:300].rstrip('.')}"


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints whole graphs, about a wrapper that the user never saw."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
