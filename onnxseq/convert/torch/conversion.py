"""From a module and an example to a model that is known to agree with it."""

from __future__ import annotations

import copy
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from onnxseq.analysis.axes import Axes, Run, find_axes, resized
from onnxseq.analysis.cases import Case
from onnxseq.analysis.examples import Sizes
from onnxseq.checking.compare import compare
from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.arguments import Call, as_numpy
from onnxseq.convert.torch.collapsing import CollapsingPlaces
from onnxseq.convert.torch.comparing import Recording
from onnxseq.convert.torch.ctc_crf import CheckedLabels
from onnxseq.convert.torch.dropouts import rehearse
from onnxseq.convert.torch.evaluating import (
    Screening,
    StableSorts,
    as_float32_on_cpu,
    checking_packed_sizes,
    evaluating,
)
from onnxseq.convert.torch.finishing import finish
from onnxseq.convert.torch.limits import Limit
from onnxseq.convert.torch.paths import Paths
from onnxseq.convert.torch.trace import Trace, Tracer, headline
from onnxseq.errors import CheckFailed, Error
from onnxseq.runtime.feeds import Feeds

_ONE_AT_A_TIME = threading.RLock()  # The stand-ins are process-wide.


@dataclass(frozen=True)
class Conversion:
    model: onnx.ModelProto
    limits: list[Limit]  # within which it agrees with the module. It does not check them yet.
    cases: list[Case]  # within the limits, the example first
    recording: Recording


def convert(
    module: torch.nn.Module, args: Any, kwargs: Any, starting: Callable[[str], None]
) -> Conversion:
    """`starting` is told of each of the five stages."""
    internals.check_version()
    module, name = as_float32_on_cpu(module), type(module).__name__
    with _ONE_AT_A_TIME, evaluating(module) as reset:
        starting("finding its axes")
        call = Call(module, args, kwargs)
        run = _runner(module, call, reset)
        with CollapsingPlaces() as collapses:
            namespaces = _first_run(module, call, run)
        _refuse_unrepeatable(module, call, reset)
        with collapses.zipping_strictly(namespaces):
            axes = find_axes(run, call.ports, call.example)
            if tables := _lists_of_fixed_size(call, run, axes):
                call = Call(module, args, kwargs, tables)
                run = _runner(module, call, reset)
                axes = find_axes(run, call.ports, call.example)
        if not axes.symbols():
            message = f"{name} ran on no other sizes than the example's, so the model's are fixed"
            warnings.warn(message, stacklevel=4)
        if order := call.unexpected_order(module):
            message = f"the inputs of {name}'s file follow kwargs, not forward: {', '.join(order)}"
            warnings.warn(f"{message}. Pass them by name, or in that order", stacklevel=4)
        dropouts = rehearse(module, lambda: run(call.example))
        tracer = Tracer(module, call, axes, namespaces, reset, dropouts, collapses.places)

        def retrace(sizes: Sizes, is_full: bool) -> Trace | None:
            with suppress(Error):
                return tracer.trace(sizes, is_full)
            return None

        try:
            starting("tracing")
            traced = tracer.trace()
            starting("translating")
            exported = tracer.translate(traced)
            starting("trying other sizes")
            recording = Recording(run, axes)
            recording.add_usual()
            paths = Paths(traced, axes, recording, retrace)
            starting("comparing")
            model = finish(exported, traced, call, axes, module, dropouts.left_out)
        except Error as error:
            raise type(error)(f"cannot export {name}: {error}") from error.__cause__
        except Exception as error:  # Ours or PyTorch's, on a graph that neither expected.
            place = user_code.line_of(error) or user_code.start_of(module.forward)
            raise Error(f"cannot export {name}: {place} ends in {headline(error)}") from error
    limits = _limits(name, model, traced, paths, recording)
    cases = [c for c in recording.results if not any(limit.refuses(c.feeds) for limit in limits)]
    return Conversion(model, limits, [c for c in cases if c not in paths.broadcasts], recording)


def _runner(module: torch.nn.Module, call: Call, reset: Callable[[], None]) -> Run:
    def run(feeds: Feeds) -> Any:
        arguments = [given.as_argument(feeds) for given in call.inputs]
        try:
            with (
                checking_packed_sizes(),
                internals.scanning_with(),
                StableSorts(),
                CheckedLabels(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                return as_numpy(call.apply(module, arguments))
        finally:
            reset()

    return run


def _first_run(module: torch.nn.Module, call: Call, run: Run) -> list[dict[str, Any]]:
    """Returns the globals of the module's code."""
    try:
        with Screening(module):
            return user_code.namespaces_run_by(lambda: run(call.example))
    except Error:
        raise
    except Exception as error:
        place = f", at {line}" if (line := user_code.line_of(error)) else ""
        raise Error(f"{type(module).__name__} fails on the example{place}: {error}") from error


def _refuse_unrepeatable(module: torch.nn.Module, call: Call, reset: Callable[[], None]) -> None:
    first = copy.deepcopy(_runner(module, call, lambda: None)(call.example))
    try:
        problem = compare("a result", first, _runner(module, call, reset)(call.example)).problem
    except Exception as error:
        problem = f"it fails: {error}"
    if problem:
        raise Error(
            f"cannot export {type(module).__name__}: called again on the example, {problem}. "
            "If it draws random numbers or keeps a state between calls, take those as inputs"
        )


def _lists_of_fixed_size(call: Call, run: Run, axes: Axes) -> list[str]:
    """The inputs that look like ragged batches and are tables, such as [h, c]."""

    def is_batch(index: int, port: Any) -> bool:
        group = next((group for group in axes.groups if (index, 0) in group), ())
        if not group or len({*call.example[port.lengths]}) > 1:
            return bool(group)
        with suppress(Exception):
            run(axes.sample(resized(axes.sizes, group, 1)))
            return True
        return False

    lists = ((i, x.port) for i, x in enumerate(call.inputs) if x.form in ("list", "lists"))
    return [port.name for index, port in lists if not is_batch(index, port)]


def _limits(
    name: str, model: onnx.ModelProto, traced: Trace, paths: Paths, recording: Recording
) -> list[Limit]:
    """Compares the model with the module. A failure that no limit mends is an error."""
    cases = [c for c in recording.results if not any(x.refuses(c.feeds) for x in traced.limits)]
    failed, limits = recording.failures(model, cases), [*traced.limits, *paths.limits]
    for case, check in failed.items():
        if case in paths.remedies and not (case in paths.broadcasts and check.difference is None):
            limits.append(paths.remedies[case])
    for case, check in failed.items():
        if case not in paths.remedies:
            places = [place for c in (case, *failed) if (place := paths.places.get(c))]
            problems = " ".join(str(own.problem) for own in (check, *failed.values()))
            raise CheckFailed(
                f"cannot export {name} faithfully: for {case.name}, {check.problem}. "
                f"{_suspect(traced, places, problems)}"
            )
    if refused := next((x for x in limits if x.refuses(recording.example.feeds)), None):
        raise Error(
            f"cannot export {name}: the file would be right only for {refused}, which the example "
            f"is not. {_suspect(traced, [refused.place or 'It'])}"
        )
    return list(dict.fromkeys(limits))


def _suspect(traced: Trace, places: Sequence[str], problems: str = "") -> str:
    if traced.loops:
        return (
            f"{' or '.join(dict.fromkeys(traced.loops))} takes apart a list of sequences, which "
            "exports only if each step is treated alike. Use pad_sequence or pack_sequence first"
        )
    if places := [*places, *traced.branches]:
        return (
            f"{' or '.join(list(dict.fromkeys(places))[:3])} takes another path at this size. "
            "Use the same operations for every size, with torch.where or a mask"
        )
    named = (traced.node_lines.get(word) for word in re.findall(r"\w+_\d+", problems))
    if line := next(filter(None, named), None):
        return f"{line} is mistranslated. Write it, or the step before, with other operations"
    if traced.repeats:
        return (
            f"Look at {' or '.join(dict.fromkeys(traced.repeats))}: only what a loop keeps in "
            "variables and lists goes from one round to the next"
        )
    return "Look for values that pass through Python or numpy"
