"""The `int8` option of `export` and `pack`."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.api.fuse import fused_and_checked
from onnxseq.api.paths import Job, Paths
from onnxseq.checking.accuracy import Accuracy, Judge
from onnxseq.checking.int8 import check_int8
from onnxseq.checking.loop import Comparison
from onnxseq.checking.progress import QUIET, Progress
from onnxseq.errors import Error
from onnxseq.graph.definition import is_built_in
from onnxseq.model.constants import inlined
from onnxseq.model.operators import our_nodes
from onnxseq.model.weight_store import WeightStore, whole
from onnxseq.quantise import dense, recurrent
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner

USUAL_ERROR = 0.05  # About 1% is typical.
LEAST_COSINE = 0.999
# Random ids are no language, and BERT loses five times as much on them as on text.
SUSPECT_ON_RANDOM_IDS = 0.995
_INTEGER_PRODUCTS = (
    "DynamicQuantize",
    "MatMulInteger",
    "QLinearMatMul",
    "MatMulNBits",
    "MatMulBnb4",
    "DequantizeLinear",
)

Reasons = list[tuple[str, str]]  # a node, and why it stays float32


class _NothingToQuantise(Error):
    """An error only if it holds for every path."""


@dataclass
class Quantised:
    model: onnx.ModelProto
    left: Reasons
    accuracy: Accuracy | None  # of products
    comparison: Comparison  # with its reference
    error: float  # relative to the float32 outputs


def quantise(
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
    inline: bool = False,
    unpacked: Sequence[tuple[str, str]] = (),
    progress: Progress = QUIET,
) -> Quantised:
    """The recurrences or, without any, the products, of each path through the model's Ifs."""
    left: Reasons = []
    accuracies: list[Accuracy] = []
    refusals: list[Error] = []

    def rewrite(job: Job) -> onnx.ModelProto:
        progress.stage("quantising")
        names = {port.name for port in job.cases.signature.input_tensors}
        own = [feeds for feeds in samples if names.issubset(feeds)]
        result, reasons = recurrent.to_int8(job.model, unpacked)
        if result is None:
            try:
                result, reasons, measured = _products(job.model, own, reasons, progress)
            except _NothingToQuantise as refusal:
                refusals.append(refusal)
                return job.model
            accuracies.append(measured)
        if job.is_path:
            check_int8(result, result, job.model, [*own, *filter(None, [job.sample])], progress)
        left.extend(reasons)
        return result

    paths = Paths(rewrite)
    truth = paths.rewritten(Job(source, Cases(source), next(iter(samples), None)))
    left += [(branch, f"not int8, since {why}") for branch, why in paths.left]
    if truth is source:
        raise _nothing_to_quantise(" is ".join(left[0])) if paths.left else refusals[0]
    accuracy = min(accuracies, key=lambda own: own.mean_cosine or 1, default=None)
    model = inlined(truth) if inline else truth
    return Quantised(model, left, accuracy, *check_int8(model, truth, source, samples, progress))


def quantise_export(
    source: onnx.ModelProto, samples: Sequence[Feeds], inline: bool
) -> onnx.ModelProto:
    """`export` has no report, so it warns of what `pack` would print."""
    with WeightStore() as store:
        result = quantise(store.lightened(source), samples, inline)
        model, messages = whole(result.model), list(_warnings_of(result))
        del result  # Its comparison maps the store's files.
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return model


def _warnings_of(result: Quantised) -> Iterator[str]:
    yield from (f"{node} is {why}" for node, why in result.left)
    if result.accuracy is None and not result.error <= USUAL_ERROR:
        yield f"int8 changes an output by {result.error:.0%}, so check the model's accuracy"


def _products(
    source: onnx.ModelProto, samples: Sequence[Feeds], left: Reasons, progress: Progress
) -> tuple[onnx.ModelProto, Reasons, Accuracy]:
    if any(is_built_in(type(own)) and "Int8" in node.op_type for node, own in our_nodes(source)):
        raise _nothing_to_quantise("it is quantised already")
    cases = Cases(source)
    fused = fused_and_checked(source, cases, next(iter(samples), None))
    model, layers, more = dense.to_int8(fused)
    left = [*left, *more]
    if model is None:
        reasons = "; ".join(f"{name} is {why}" for name, why in left)
        is_done = any(node.op_type.startswith(_INTEGER_PRODUCTS) for node in source.graph.node)
        raise _nothing_to_quantise(
            reasons or ("it is quantised already" if is_done else "it has none")
        )
    progress.stage("measuring the accuracy of int8")
    judge = Judge(fused, cases, samples)
    accuracy = judge.accuracy(Runner(model, "auto").results)
    if _is_enough(accuracy, SUSPECT_ON_RANDOM_IDS if judge.is_on_random_ids else LEAST_COSINE):
        return model, left, accuracy
    worst = _worst_layers(fused, len(layers), judge, progress)
    kept = [layers[number] for number in sorted(worst)]
    model = dense.to_int8(fused, kept).model or model
    why = f"not int8, to keep the cosine at {LEAST_COSINE}"
    left += [(name, why) for name in kept]
    return model, left, judge.accuracy(Runner(model, "auto").results)


def _worst_layers(
    source: onnx.ModelProto, count: int, judge: Judge, progress: Progress
) -> list[int]:
    """The fewest that must stay float32, in the order of the harm that each does alone."""
    runner = Runner(dense.to_int8(source, switches=True).model or source, "auto")

    def accuracy(in_int8: Sequence[int]) -> Accuracy:
        flags = {dense.SWITCHES: np.isin(np.arange(count), in_int8)}
        return judge.accuracy(lambda feeds: runner.results(feeds | flags))

    numbers = progress.over(range(count), "choosing the layers that stay float32")
    cosines = [accuracy([number]).mean_cosine or 0 for number in numbers]
    order = sorted(range(count), key=cosines.__getitem__)
    return order[
        : bisect_left(range(count), True, 1, key=lambda n: _is_enough(accuracy(order[n:])))
    ]


def _is_enough(accuracy: Accuracy, least: float = LEAST_COSINE) -> bool:
    return accuracy.mean_cosine is None or accuracy.mean_cosine >= least


def _nothing_to_quantise(reason: str) -> Error:
    return _NothingToQuantise(
        "int8: expected a model with a ragged LSTM or GRU, or with products of float32 weights, "
        f"to quantise, but {reason}"
    )
