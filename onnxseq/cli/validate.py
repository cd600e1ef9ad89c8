"""Compare every backend with the reference, and each sequence alone with its batch."""

from __future__ import annotations

import argparse

import onnx

from onnxseq.checking.compare import TOLERANCE
from onnxseq.checking.progress import Progress
from onnxseq.checking.report import Report, failures
from onnxseq.checking.validate import validator_for
from onnxseq.cli import common
from onnxseq.datasets.sample import read_sample
from onnxseq.model.weight_store import WeightStore

_MOST_LINES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_samples(parser, _MOST_LINES)
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="absolute plus relative")
    parser.add_argument(
        "--gradients", action="store_true", help="also check them, by finite differences"
    )
    common.add_backend(parser, None, "check only this one; default: all")


def main(options: argparse.Namespace) -> int:
    with WeightStore() as store, Progress() as progress:
        progress.show()
        report = _validate(store.read(options.model), options, progress)
    common.show(options, report.to_dict(), str(report))
    return 0 if report.ok else 1 if failures(report) else 2


def _validate(model: onnx.ModelProto, options: argparse.Namespace, progress: Progress) -> Report:
    chosen = options.backend and [b for b in [options.backend] if b != "reference"]
    validator = validator_for(
        model,
        gradients=options.gradients,
        backends=chosen,
        tolerance=options.tolerance,
    )
    if options.inputs is None:
        cases = validator.generated()
    else:
        sample = read_sample(options.inputs, model, validator.signature, _MOST_LINES)
        cases = [validator.given(sample)]
    return validator.run(cases, progress)
