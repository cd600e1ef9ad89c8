"""`export` of a PyTorch module."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import onnx

from onnxseq.api.int8 import quantise_export
from onnxseq.api.pack import pack_and_report
from onnxseq.convert.torch.comparing import Case, first_failure
from onnxseq.convert.torch.conversion import convert
from onnxseq.errors import CheckFailed, Error
from onnxseq.files import PathLike
from onnxseq.graph.emit import inline_bodies
from onnxseq.model.saving import write_model
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import unflatten


def export_module(
    module: Any, args: Any, path: PathLike | None, kwargs: Any, inline: bool, int8: bool
) -> onnx.ModelProto:
    model, cases = convert(module, args, kwargs)
    zeroed: list[str] = []
    try:
        model, zeroed = _packed(model, cases)
    except Error as error:  # The model is right as it is, only slower.
        message = f"{type(module).__name__} is exported without `pack`: {error}"
        warnings.warn(message, stacklevel=3)
    if int8:
        model = quantise_export(model, [case.feeds for case in cases], inline)
    elif inline:
        _check(model := inline_bodies(model), cases, zeroed)
    if path is not None:
        write_model(model, path)
    return model


def _packed(model: onnx.ModelProto, cases: Sequence[Case]) -> tuple[onnx.ModelProto, list[str]]:
    """The packed model, and its outputs that are now zero at padded positions."""
    example = unflatten(Signature.of(model).inputs, cases[0].feeds)
    packed, report = pack_and_report(model, args=example)
    zeroed = [name for name, padding in report.padded_outputs.items() if padding == "zero"]
    if packed is not model:
        _check(packed, cases, zeroed)
    return packed, zeroed


def _check(model: onnx.ModelProto, cases: Sequence[Case], zeroed: Sequence[str]) -> None:
    if failure := first_failure(model, cases, zeroed):
        raise CheckFailed(f"the model failed its check: for {failure[0]}, {failure[1]}")
