"""From a module and an example to a model that is known to agree with it."""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.arguments import Call, Value, as_numpy
from onnxseq.convert.torch.axes import Run, find_axes, lists_of_fixed_size
from onnxseq.convert.torch.comparing import Case, difference, first_failure, make_cases
from onnxseq.convert.torch.evaluating import (
    StableSorts,
    as_float32_on_cpu,
    checking_packed_sizes,
    evaluating,
)
from onnxseq.convert.torch.finishing import finish
from onnxseq.convert.torch.trace import Trace, trace
from onnxseq.errors import CheckFailed, Error

_ONE_AT_A_TIME = threading.RLock()  # The stand-ins are process-wide.


def convert(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[onnx.ModelProto, list[Case]]:
    """The model, and the cases on which it agrees with the module."""
    internals.check_version()
    module, name = as_float32_on_cpu(module), type(module).__name__
    with _ONE_AT_A_TIME, evaluating(module) as reset:
        call = Call(module, args, kwargs)
        run = _runner(module, call, reset)
        try:
            namespaces = user_code.namespaces_run_by(lambda: run([x.example for x in call.inputs]))
        except Error:
            raise
        except Exception as error:
            place = f", at {line}" if (line := user_code.line_of(error)) else ""
            raise Error(f"{name} fails on the example{place}: {error}") from error
        _refuse_unrepeatable(module, call, reset)
        axes = find_axes(run, call.inputs)
        if tables := lists_of_fixed_size(run, axes):
            call = Call(module, args, kwargs, tables)
            run = _runner(module, call, reset)
            axes = find_axes(run, call.inputs)
        if not axes.symbols():
            message = f"{name} ran on no other sizes than the example's, so the model's are fixed"
            warnings.warn(message, stacklevel=4)
        traced = trace(module, call, axes, namespaces)
        reset()
        cases = make_cases(run, call, axes, traced.assumptions)
    weights = dict(module.named_parameters(remove_duplicate=False))
    model = finish(traced, call, axes, {*weights, *module.state_dict()})
    if failure := first_failure(model, cases):
        case, problem = failure
        raise CheckFailed(
            f"cannot export {name} faithfully: for {case}, {problem}. {_suspect(case, traced)}"
        )
    return model, cases


def _runner(module: torch.nn.Module, call: Call, reset: Callable[[], None]) -> Run:
    def run(values: Sequence[Value]) -> Any:
        arguments = [x.as_argument(value) for x, value in zip(call.inputs, values, strict=True)]
        try:
            with checking_packed_sizes(), StableSorts(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return as_numpy(call.apply(module, arguments))
        finally:
            reset()

    return run


def _refuse_unrepeatable(module: torch.nn.Module, call: Call, reset: Callable[[], None]) -> None:
    example = [x.example for x in call.inputs]
    first = copy.deepcopy(_runner(module, call, lambda: None)(example))
    try:
        problem = difference(first, _runner(module, call, reset)(example))
    except Exception as error:
        problem = f"it fails: {error}"
    if problem:
        raise Error(
            f"cannot export {type(module).__name__}: called again on the example, {problem}. "
            "If it draws random numbers or keeps a state between calls, take those as inputs"
        )


def _suspect(case: Case, traced: Trace) -> str:
    if traced.loops:
        return (
            f"{' or '.join(dict.fromkeys(traced.loops))} takes apart a list of sequences, which "
            "exports only if each step is treated alike. Use pad_sequence or pack_sequence first"
        )
    if places := [a.place for a in case.breaks if a.place] + traced.branches:
        return (
            f"{' or '.join(list(dict.fromkeys(places))[:3])} takes another path at this size. "
            "Use the same operations for every size, with torch.where or a mask"
        )
    return "Look for values that pass through Python or numpy"
