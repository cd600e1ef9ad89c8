"""Runs PyTorch's exporter on a module, with our stand-ins in place."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.arguments import Call, Names, read_result
from onnxseq.convert.torch.axes import Axes
from onnxseq.convert.torch.internals import Assumption
from onnxseq.convert.torch.packed import Sequences
from onnxseq.convert.torch.python_values import symbolic_values
from onnxseq.errors import Error
from onnxseq.graph.building import OPSET
from onnxseq.model.signature import Tree

WEIGHT_PREFIX = "module."
_INSTEAD_OF_LOOPS = (
    "In place of a Python loop over time, use nn.LSTM, nn.GRU or nn.RNN, or export one step and "
    "loop outside. In place of a loop over the batch, use a mask, gather, pad_sequence or "
    "unpad_sequence"
)


@dataclass
class Trace:
    model: ir.Model = field(init=False)
    outputs: Tree = ()
    output_names: list[str] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    calls: dict[str, str | None] = field(default_factory=dict)  # each function's first line
    branches: list[str] = field(default_factory=list)  # lines that ask for the longest sequence
    loops: list[str] = field(default_factory=list)  # lines that go through a list of sequences


def trace(
    module: torch.nn.Module, call: Call, axes: Axes, namespaces: Sequence[dict[str, Any]]
) -> Trace:
    tensors, shapes, symbols = [], [], axes.symbols()
    for i, value in enumerate(axes.sample(axes.sizes)):
        free = {axis: torch.export.Dim.DYNAMIC for k, axis in symbols if k == i and axis >= 0}
        if isinstance(value, list):
            tensors += [torch.cat(value), torch.tensor([len(sequence) for sequence in value])]
            steps = {max(axis - 1, 0): dim for axis, dim in free.items()}
            shapes += [steps, {0: free[0]} if 0 in free else {}]
        else:
            tensors.append(value)
            shapes.append(free)
    name, validations = type(module).__name__, _Validations()
    with _quiet():
        while True:
            result = Trace()
            traced = _Traced(module, _flat_forward(call, namespaces, result, validations))
            try:
                program = torch.export.export(
                    traced, tuple(tensors), dynamic_shapes=(tuple(shapes),), strict=False
                )
                _refuse_frozen(result.assumptions)
                break
            except Exception as error:
                if not (user_code.raised(error) and validations.try_other()):
                    raise Error(f"cannot export {name}: {_explain(error, result)}") from error
        try:
            exported = torch.onnx.export(
                program, opset_version=OPSET, optimize=False, verbose=False
            )
        except Exception as error:
            raise Error(f"cannot export {name}: {_untranslated(error, result)}") from error
    assert exported is not None
    result.model = exported.model
    return result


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
        if (name := getattr(func, "__name__", "")) not in self.lines:
            self.lines[name] = user_code.current_line()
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


def _flat_forward(
    call: Call, namespaces: Sequence[dict[str, Any]], result: Trace, validations: _Validations
) -> Any:
    class Watched(list[torch.Tensor]):
        def __iter__(self) -> Iterator[torch.Tensor]:
            result.loops += filter(None, [user_code.calling_line()])
            return super().__iter__()

        def __getitem__(self, index: Any) -> Any:
            result.loops += filter(None, [user_code.calling_line()])
            return super().__getitem__(index)

    def note(assumption: Assumption) -> None:
        result.assumptions.append(assumption)
        _refuse_frozen([assumption])  # at once, since unrolling a loop is slow

    def decide(condition: Any, sequences: Sequences) -> bool | None:
        if user_code.in_validation():
            return validations.next_outcome()
        # Padding again up to the input's length also works where nothing is missing. The cases
        # have batches of both kinds, in case the branch does something else.
        outcome = internals.outcome_if_shorter(condition, sequences.longest)
        if outcome is not None:
            result.branches += filter(None, [user_code.current_line()])
        return outcome

    def forward(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        sequences, flat, arguments = Sequences(), (x.clone() for x in tensors), []
        for given in call.inputs:
            argument: Any = next(flat)
            if given.ragged:
                argument = Watched(sequences.as_list(argument, next(flat)))
            if given.form.startswith("packed"):
                argument = sequences.pack_sequence(argument, given.form == "packed sorted")
            arguments.append(argument)
        with (
            sequences.standing_in(),
            symbolic_values(sequences, namespaces),
            _FirstCalls(result.calls),
            internals.watching_assumptions(
                user_code.current_line, note, lambda c: decide(c, sequences)
            ),
        ):
            returned = call.apply(module, arguments)
        result.outputs, named = read_result(returned, Names(call.names.taken), sequences.as_batch)
        if not named:
            raise Error("it returns no tensor")
        result.output_names = list(named)
        return tuple(named.values())

    return forward


def _refuse_frozen(assumptions: Sequence[Assumption]) -> None:
    for assumption in assumptions:
        if assumption.freezes:
            raise Error(
                f"{assumption.place or 'it'} needs a batch size or length as a Python number, so "
                f"the model would be right for one size only. {_INSTEAD_OF_LOOPS}"
            )


def _explain(error: Exception, result: Trace) -> str:
    try:
        _refuse_frozen(result.assumptions)  # PyTorch may have wrapped or swallowed it.
    except Error as frozen:
        return str(frozen)
    if isinstance(error, Error):
        return str(error)
    place = user_code.line_of(error) or "it"
    if internals.depends_on_data(error):
        return (
            f"{place} branches or loops in Python on a tensor's values, which a graph cannot. "
            f"In place of a branch, use torch.where or a mask. {_INSTEAD_OF_LOOPS}"
        )
    return f"{place} cannot be traced: {_headline(error)}. Use tensor operations only"


def _untranslated(error: BaseException, result: Trace) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if not (found := re.search(r"op='\w+\._?(\w+)'", str(error))):
        return f"PyTorch cannot translate it to ONNX: {_headline(error)}"
    lines = (line for name, line in result.calls.items() if name.endswith(found[1]))
    place = result.calls.get(found[1]) or next(lines, None) or "it"
    return f"{place} uses {found[1]}, which has no ONNX form. Write it with other operations"


def _headline(error: BaseException) -> str:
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
