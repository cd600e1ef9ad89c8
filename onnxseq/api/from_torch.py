"""`export` of a PyTorch module."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
from tqdm import tqdm

from onnxseq.api.int8 import quantise_export
from onnxseq.api.pack import pack_and_report
from onnxseq.convert.torch.conversion import Conversion, convert
from onnxseq.convert.torch.limits import with_limits
from onnxseq.errors import CheckFailed
from onnxseq.files import PathLike
from onnxseq.graph.emit import inline_bodies
from onnxseq.model.saving import write_model
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import unflatten

_STAGES = 7


def export_module(
    module: Any, args: Any, path: PathLike | None, kwargs: Any, inline: bool, int8: bool
) -> onnx.ModelProto:
    name = type(module).__name__
    with _progress(name) as starting:
        found = convert(module, args, kwargs, starting)
        starting("packing")
        try:
            model, zeroed = _packed(found)
        except Exception as error:  # The model is right as it is, only slower.
            model, zeroed = found.model, []
            warnings.warn(f"{name} is exported without `pack`: {error}", stacklevel=3)
        starting("finishing")
        if found.limits:
            model = with_limits(model, found.limits)
        if inline and not int8:
            model = inline_bodies(model)
        if found.limits or (inline and not int8):
            _check(model, found, zeroed)
        if int8:
            model = quantise_export(model, [case.feeds for case in found.cases], inline)
        if path is not None:
            write_model(model, path)
    for limit in (limit for limit in found.limits if limit.place):
        message = f"{name}'s file takes only {limit}, since {limit.place} depends on that size"
        warnings.warn(message, stacklevel=3)
    return model


@contextmanager
def _progress(name: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that starts the next stage. Only a terminal shows it."""
    layout = "{desc} {bar:20} {elapsed}"
    with tqdm(total=_STAGES, disable=None, leave=False, bar_format=layout) as bar:

        def starting(stage: str) -> None:
            bar.update()
            bar.set_description_str(f"Exporting {name}: {stage}")

        yield starting


def _packed(found: Conversion) -> tuple[onnx.ModelProto, list[str]]:
    """The packed model, and its outputs that are now zero at padded positions."""
    example = unflatten(Signature.of(found.model).inputs, found.cases[0].feeds)
    packed, report = pack_and_report(found.model, args=example)
    zeroed = [name for name, padding in report.padded_outputs.items() if padding == "zero"]
    if packed is not found.model:
        _check(packed, found, zeroed)
    return packed, zeroed


def _check(model: onnx.ModelProto, found: Conversion, zeroed: Sequence[str]) -> None:
    for case, check in found.recording.failures(model, found.cases, zeroed).items():
        raise CheckFailed(f"the model failed its check: for {case.name}, {check.problem}")
