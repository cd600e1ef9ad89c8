"""`pack`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import set_external_data, uses_external_data

from onnxseq.api.writing import run_checker, write_model
from onnxseq.checking.pack_report import PackReport
from onnxseq.checking.packed import Comparison
from onnxseq.checking.padded_inputs import PaddedInputs
from onnxseq.packing.packer import pack_model
from onnxseq.packing.ragged import make_ragged
from onnxseq.runtime.feeds import sample_feeds
from onnxseq.runtime.files import ModelSource, PathLike, atomic_write, read_model, serialize
from onnxseq.runtime.signature import Signature

Sample = tuple[Any, ...] | Mapping[str, Any]
_PAGE = 4096  # Weights that start on a page can be mapped into memory.


def pack(
    model: ModelSource,
    path: PathLike | None = None,
    *,
    args: Sample | None = None,
    ragged: bool = False,
    verbose: bool = False,
) -> onnx.ModelProto:
    """The same model, with the same inputs and outputs, without the work on padding.

    The result is compared with the source, on generated inputs and on `args`, and written to `path`
    only if they agree. `ragged` gives it ragged inputs and outputs in place of padded ones.
    `verbose` also times the two, and prints a report.
    """
    packed, report = pack_and_report(model, path, args, ragged, timed=verbose)
    if verbose:
        print(report)
    return packed


def pack_and_report(
    model: ModelSource,
    path: PathLike | None = None,
    args: Sample | None = None,
    ragged: bool = False,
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
    if packed.changed:
        comparison = Comparison(source, packed, inputs)
        found = comparison.check(result if ragged else None)
        report.largest_difference, report.batches = found.largest, found.batches
        report.quantisation_spread = found.spread
        for name in [] if ragged else comparison.names:
            report.padded_outputs[name] = "zero" if name in found.changed else "unchanged"
        if timed:
            report.speed_up = comparison.speed_ups(source, threads)
            report.timed_on = "the given inputs" if args else "a generated batch of 32 sentences"
    if path is not None:
        _write(result, Path(path), _external_weights(model))
    return result, report


def _external_weights(model: ModelSource) -> set[str]:
    if not isinstance(model, str | os.PathLike):
        return set()
    weights = read_model(model, external_data=False).graph.initializer
    return {tensor.name for tensor in weights if uses_external_data(tensor)}


def _write(model: onnx.ModelProto, path: Path, external: set[str]) -> None:
    """Weights that the source kept in a file of their own go to `<path>.data`."""
    if not external:
        write_model(model, path)
        return
    run_checker(serialize(model), path)
    light, location = onnx.ModelProto(), f"{path.name}.data"
    light.CopyFrom(model)
    with atomic_write(path) as file, atomic_write(path.with_name(location)) as data:
        for tensor in (t for t in light.graph.initializer if t.name in external and t.raw_data):
            data.write(bytes(-data.tell() % _PAGE))
            set_external_data(tensor, location, data.tell(), len(tensor.raw_data))
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        file.write(serialize(light))
