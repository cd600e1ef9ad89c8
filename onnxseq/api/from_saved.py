"""`export`, for the files of Torch7 and BigDL."""

from __future__ import annotations

import gc
import logging
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxseq.analysis.inputs import Case
from onnxseq.analysis.roles import roles_of
from onnxseq.checking.validate import Validator
from onnxseq.convert.saved import held_back
from onnxseq.convert.saved.files import load
from onnxseq.convert.saved.translate import translate
from onnxseq.errors import CheckFailed, Error
from onnxseq.files import PathLike, atomic_write
from onnxseq.graph.emit import inline_bodies
from onnxseq.model.saving import run_checker
from onnxseq.runtime.backends import native
from onnxseq.runtime.runner import Runner

HOLD_BACK = 2**16  # bytes of one weight
_BRIEF = ("lengths 0 and 1", "batch of one")
LARGE = 2**25  # bytes of all weights, from which on their copies are what matters


def export_saved(
    source: PathLike, args: Any, path: PathLike | None, weights: PathLike | None, inline: bool
) -> onnx.ModelProto:
    saved = load(source, weights)
    large = saved.size >= LARGE
    result = translate(saved, str(source), args, HOLD_BACK if large else None)
    del saved
    if large:
        gc.collect()  # The file's values refer to each other, and hold all of its bytes.
    for message in result.warnings:
        warnings.warn(message, stacklevel=3)
    if result.narrowed:
        logging.getLogger("onnxseq").warning("the float64 weights are exported as float32")
    truth, held = result.built.model, result.built.held_back
    model = inline_bodies(truth) if inline else truth
    if path is not None:
        _verify(model, truth, held, result.args, path)
    pieces = held_back.pieces(model, held)
    if path is not None:
        with atomic_write(path) as file:
            file.writelines(pieces)
    content = b"".join(pieces)
    pieces.clear()
    held.clear()
    return onnx.ModelProto.FromString(content)


def _verify(
    model: onnx.ModelProto,
    truth: onnx.ModelProto,
    held: dict[str, np.ndarray],
    args: tuple[Any, ...],
    path: PathLike,
) -> None:
    """Held weights are fed as inputs to the backends that serve, of which one is open at a time."""
    fed, fed_truth = (held_back.with_weights_as_inputs(m, held) for m in (model, truth))
    run_checker(fed, path)
    cases: list[Case] = []
    reference = None
    serving = [["portable"], *[["native"]] * native.is_built()]
    for backends in serving if held else [None]:
        validator = Validator(fed, truth=fed_truth, backends=backends)
        validator.roles = roles_of(truth, validator.signature)
        cases = cases or _cases(validator, args, held)
        if held:
            reference = reference or _Recorded(fed_truth, cases)
            validator.reference = reference
        if not (report := validator.run(cases)).ok:
            raise CheckFailed("the model failed its check:", *str(report).splitlines())
        del validator
        if held:
            gc.collect()


def _cases(validator: Validator, args: tuple[Any, ...], held: dict[str, np.ndarray]) -> list[Case]:
    generated = validator.generated()
    if held:
        generated = [case for case in generated if case.name in _BRIEF] or generated
    return [replace(case, feeds=case.feeds | held) for case in (validator.given(args), *generated)]


class _Recorded(Runner):
    """The reference, run ahead, so that its scratch memory and a backend's never add up."""

    def __init__(self, model: onnx.ModelProto, cases: list[Case]) -> None:
        super().__init__(model, "reference")
        self._results: dict[int, list[Any]] = {}
        for case in cases:
            with suppress(Error):  # It comes up again when the case is checked.
                self._results[id(case.feeds)] = super().run(None, case.feeds)

    def run(self, names: Any, feeds: Mapping[str, Any], *_: Any, **__: Any) -> list[Any]:  # type: ignore[override]
        return self._results.get(id(feeds)) or super().run(names, feeds)
