"""Take the work on padding out of a model, and report what that gains."""

from __future__ import annotations

import argparse

from onnxseq.api.pack import pack_and_report
from onnxseq.cli import common
from onnxseq.datasets.sample import read_sample
from onnxseq.files import refuse_to_overwrite
from onnxseq.model.reading import read_model
from onnxseq.model.signature import Signature

_MOST_LINES = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_samples(parser, _MOST_LINES)
    parser.add_argument("-o", "--output", help="the packed .onnx file; default: only report")
    parser.add_argument("--ragged", action="store_true", help="take and give ragged batches")
    parser.add_argument(
        "--int8", action="store_true", help="quantise the recurrences, or else the products"
    )
    common.add_threads(parser)


def main(options: argparse.Namespace) -> int:
    refuse_to_overwrite(options.output, options.model, options.inputs)
    refuse_to_overwrite(options.output and f"{options.output}.data", options.inputs)
    sample = None
    if options.inputs is not None:
        model = read_model(options.model, external_data=False)
        sample = read_sample(options.inputs, model, Signature.of(model), _MOST_LINES)
    _, report = pack_and_report(
        options.model,
        options.output,
        sample,
        options.ragged,
        int8=options.int8,
        verbose=True,
        threads=options.threads,
        with_weights=False,
    )
    common.show(options, report.to_dict(), str(report))
    return 0
