"""`pack`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from onnxseq.analysis.padded_inputs import PaddedInputs
from onnxseq.api.int8 import quantise
from onnxseq.checking.pack_report import PackReport
from onnxseq.checking.packed import Comparison
from onnxseq.files import PathLike
from onnxseq.model.reading import ModelSource, read_model
from onnxseq.model.saving import write_like
from onnxseq.model.signature import Signature
from onnxseq.packing.packer import pack_model
from onnxseq.packing.ragged import make_ragged
from onnxseq.runtime.feeds import sample_feeds

Sample = tuple[Any, ...] | Mapping[str, Any]


def pack(
    model: ModelSource,
    path: PathLike | None = None,
    *,
    args: Sample | None = None,
    ragged: bool = False,
    int8: bool = False,
    verbose: bool = False,
) -> onnx.ModelProto:
    """The same model, with the same inputs and outputs, without the work on padding.

    The result is compared with the source, on generated inputs and on `args`, and written to `path`
    only if they agree. `ragged` gives it ragged inputs and outputs in place of padded ones.
    `int8` quantises its LSTM and GRU layers. `verbose` also times the two, and prints a report.
    """
    packed, report = pack_and_report(model, path, args, ragged, int8=int8, timed=verbose)
    if verbose:
        print(report)
    return packed


def pack_and_report(
    model: ModelSource,
    path: PathLike | None = None,
    args: Sample | None = None,
    ragged: bool = False,
    *,
    int8: bool = False,
    timed: bool = False,
    threads: int | None = None,
) -> tuple[onnx.ModelProto, PackReport]:
    source = read_model(model)
    inputs = PaddedInputs(
        source, None if args is None else sample_feeds(Signature.of(source), args)
    )
    packed = pack_model(source, inputs.probes)
    report = PackReport(dict(packed.packed.most_common()), dict(packed.native), packed.left)
    result = make_ragged(packed) if ragged else packed.model
    timed_model, comparison = packed.model, None
    if packed.changed:
        comparison = Comparison(source, packed, inputs)
        found = comparison.check(result if ragged else None)
        report.largest_difference, report.batches = found.largest, found.batches
        report.quantisation_spread = found.spread
        for name in [] if ragged else comparison.names:
            report.padded_outputs[name] = "zero" if name in found.changed else "unchanged"
    if int8:
        samples = [] if inputs.sample is None else [inputs.sample]
        timed_model, left, report.int8_error = quantise(packed.model, samples, unpacked=packed.left)
        result = quantise(result, []).model if ragged else timed_model
        report.left = list((dict(report.left) | dict(left)).items())
    if timed and (int8 or comparison):
        comparison = comparison or Comparison(source, packed, inputs)
        report.speed_up = comparison.speed_ups(source, timed_model, threads)
        report.timed_on = "the given inputs" if args else "a generated batch of 32 sentences"
    if path is not None:
        write_like(model, result, path)
    return result, report
