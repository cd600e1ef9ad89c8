"""`pack`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxseq.analysis.cases import Cases, as_given
from onnxseq.analysis.roles import markers_among
from onnxseq.api.int8 import quantise
from onnxseq.api.pack_report import PackReport
from onnxseq.api.rewriting import packed_and_fused, with_free_batch
from onnxseq.checking.packed import PackedComparison, check_ragged
from onnxseq.checking.progress import Progress
from onnxseq.checking.report import require
from onnxseq.checking.timing import speed_ups
from onnxseq.files import PathLike
from onnxseq.model.reading import ModelSource
from onnxseq.model.saving import Destination, fits_one_file
from onnxseq.model.weight_store import WeightStore, is_large, whole
from onnxseq.packing.packer import Packed
from onnxseq.packing.ragged import RaggedPorts, make_ragged, ragged_ports
from onnxseq.runtime.feeds import Feeds, sample_feeds

Sample = tuple[Any, ...] | Mapping[str, Any]
_PACKED = ("onnxseq.attention", "onnxseq.rnn", "onnxseq.variable_length")


def pack(
    model: ModelSource,
    path: PathLike | None = None,
    *,
    args: Sample | None = None,
    ragged: bool = False,
    int8: bool = False,
    verbose: bool = False,
) -> onnx.ModelProto:
    """The same model, with the same inputs and outputs, without the work on padding, and fused.

    The result is compared with the source, on generated inputs and on `args`, and written to `path`
    only if they agree. A batch that is fixed at 1 is freed, where the rows are independent.
    `ragged` gives it ragged inputs and outputs in place of padded ones.
    `int8` quantises its LSTM and GRU layers or, if it has none, its products with weights and its
    embedding tables. `verbose` also shows the progress, times the two, and prints a report.

    A result beyond 2 GiB that goes to `path` is returned as it is stored there, with references to
    `<path>.data` in place of its large weights.
    """
    packed, report = pack_and_report(model, path, args, ragged, int8=int8, verbose=verbose)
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
    verbose: bool = False,
    threads: int | None = None,
    with_weights: bool = True,
    timed: bool = True,
) -> tuple[onnx.ModelProto, PackReport]:
    """`verbose` shows progress, and times if `timed`.

    Without `with_weights`, only the report is of use.
    """
    with WeightStore() as store, Progress() as progress:
        source = store.read(model)
        destination = None if path is None else Destination(path, model, store.external)
        if verbose:
            progress.show(in_logs_too=is_large(source))
        cases = Cases(source)
        sample = None if args is None else sample_feeds(cases.signature, args)
        report = PackReport()
        source, cases = with_free_batch(source, cases, sample, report, progress)
        result, padded = _checked(source, cases, sample, ragged, int8, report, progress)
        if verbose and timed and padded is not source:
            feeds = sample or cases.sentences(32)
            report.speed_up = speed_ups(source, padded, feeds, threads, progress)
            report.timed_on = "the given inputs" if args else "a generated batch of 32 sentences"
        store.expect_unchanged()
        if destination is not None:
            progress.stage("writing")
            written = destination.write(result)
            if not (store.external.files and fits_one_file(result)):  # It is whole, or cannot be.
                return written, report
        return whole(result) if with_weights else result, report


def _checked(
    source: onnx.ModelProto,
    cases: Cases,
    sample: Feeds | None,
    ragged: bool,
    int8: bool,
    report: PackReport,
    progress: Progress,
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The result, and the same with the source's inputs and outputs."""
    packed = packed_and_fused(source, cases, sample, report, progress)
    report.was_packed = any(node.domain in _PACKED for node in source.graph.node)
    ports = _ragged_ports(packed, cases, report.was_packed) if ragged else None
    padded = packed.model
    result = padded if ports is None else make_ragged(padded, ports)
    if padded is not source or ports is not None:
        comparison = PackedComparison(source, packed)
        batches = cases.for_rewrites(as_given(sample, generated=False), packed.limits)
        require(comparison.run(batches, progress), "the packed model")
        if ports is not None:
            check_ragged(result, ports, comparison, progress)
        _describe(report, comparison, [] if ragged else [y.name for y in source.graph.output])
    if int8:
        samples = [] if sample is None else [sample]
        done = quantise(padded, samples, unpacked=packed.left, progress=progress)
        result = padded = done.model
        if ports is not None:
            check_ragged(result := make_ragged(padded, ports), ports, done.comparison, progress)
        report.int8_error, report.int8_accuracy = done.error, done.accuracy
        report.left = list((dict(report.left) | dict(done.left)).items())
    return result, padded


def _ragged_ports(packed: Packed, cases: Cases, was_packed: bool) -> RaggedPorts | None:
    """None for a model that is ragged already."""
    if any(role.port.ragged for role in cases.roles):
        return None
    markers = markers_among(cases.roles) if was_packed and not packed.changed else []
    return ragged_ports(
        packed.model, cases, [*packed.markers.values(), *markers], packed.with_steps
    )


def _describe(report: PackReport, comparison: PackedComparison, outputs: Sequence[str]) -> None:
    differences = [check.difference for check in comparison.checks if check.difference is not None]
    report.largest_difference, report.batches = max(differences), len(comparison.expected)
    if (tolerance := comparison.tolerance).is_quantised:
        report.quantisation_spread = max(tolerance.batch_spread, tolerance.rounding_spread)
    for name in outputs:
        report.padded_outputs[name] = "zero" if name in comparison.changed else "unchanged"
