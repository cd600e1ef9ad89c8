"""Write a model that also computes gradients, after checking them."""

from __future__ import annotations

import argparse

from onnxseq.api.grad import grad
from onnxseq.cli import common
from onnxseq.errors import printable
from onnxseq.files import refuse_to_overwrite
from onnxseq.runtime.gradient_io import SUFFIX, GradientPorts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("-o", "--output", required=True, help="the .onnx file to write")
    parser.add_argument(
        "--wrt",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="inputs or initializers; default: the weights",
    )


def main(options: argparse.Namespace) -> int:
    refuse_to_overwrite(options.output, options.model)
    ports = GradientPorts.of(grad(options.model, options.wrt, options.output))
    assert ports is not None
    inputs, outputs = ([name + SUFFIX for name in names] for names in ports)
    text = f"checked and wrote {options.output}, with {len(outputs)} gradient(s)"
    common.show(
        options, {"output": options.output, "inputs": inputs, "outputs": outputs}, printable(text)
    )
    return 0
