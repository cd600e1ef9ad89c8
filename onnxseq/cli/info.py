"""Describe a model or, without one, this install."""

from __future__ import annotations

import argparse
import math
import platform
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from itertools import zip_longest
from typing import Any

import onnx

from onnxseq.checking.report import table
from onnxseq.cli import common
from onnxseq.convert.saved.files import is_saved_model, load
from onnxseq.errors import Error, printable
from onnxseq.graph.definition import find
from onnxseq.model.protos import opsets_of, walk
from onnxseq.model.reading import read_model
from onnxseq.model.signature import Signature, leaves
from onnxseq.runtime.backends import native
from onnxseq.runtime.backends.onnxruntime import EXTENSIONS_DOMAINS

_PACKAGES = ("onnxseq", "onnx", "onnxruntime", "onnxruntime-extensions", "numpy")
_KERNELS = "native kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="an .onnx file, or one of Torch7 or BigDL")
    parser.add_argument("--weights", help="BigDL's separate weight file, to check it")
    common.add_backend(parser, "auto", "name the kernels of this one; default: auto")


def main(options: argparse.Namespace) -> int:
    if is_saved_model(options.model):
        from onnxseq.cli import saved_info  # Its rules are of no use to the other commands.

        facts = saved_info.facts_of(load(options.model, options.weights))
        text = saved_info.format_facts(facts)
    elif options.weights is not None:
        raise Error("--weights is for a BigDL file")
    elif options.model is None:
        facts = _install()
        text = table(["part", "this install"], _wrapped(facts))
    else:
        facts = _model(read_model(options.model, external_data=False), options.backend)
        text = _format_model(facts)
    common.show(options, facts, text)
    return 0


def _wrapped(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, fact in facts.items():
        lines = textwrap.wrap(fact) if name == _KERNELS else [fact]
        yield from zip_longest([name], lines, fillvalue="")


def _install() -> dict[str, Any]:
    facts = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            facts[package] = version(package)
        except PackageNotFoundError:
            facts[package] = "not installed"
    try:
        facts["native library"] = native.library_path()
    except Error as error:
        return facts | {"native library": str(error), "default backend": "portable"}
    kernels = native.kernels()
    return facts | {
        "instruction set": kernels.instruction_set,
        _KERNELS: ", ".join(sorted(name for _, name in kernels.operators)),
        "default backend": "native",
    }


def _model(model: onnx.ModelProto, backend: str) -> dict[str, Any]:
    signature = Signature.of(model)
    if backend == "auto":
        backend = "native" if native.is_built() else "portable"
    counts = Counter((node.domain, node.op_type) for node in walk(model.graph.node))
    weights = [t for t in model.graph.initializer if t.data_type != onnx.TensorProto.INT64]
    return {
        "inputs": {port.name: str(port) for port in leaves(signature.inputs)},
        "outputs": {port.name: str(port) for port in leaves(signature.outputs)},
        "weights": sum(math.prod(tensor.dims) for tensor in weights),
        "opset": opsets_of(model).get(""),
        "backend": backend,
        "operators": [
            {
                "domain": domain,
                "name": name,
                "count": count,
                "kernel": _kernel(model, domain, name, backend),
            }
            for (domain, name), count in sorted(
                counts.items(), key=lambda item: (not item[0][0], item[0])
            )
        ],
    }


def _kernel(model: onnx.ModelProto, domain: str, name: str, backend: str) -> str:
    if backend == "native" and (domain, name) in (kernels := native.kernels()).operators:
        return f"native ({kernels.instruction_set})"
    if backend in ("reference", "extensions") and find(domain, name, opsets_of(model)):
        return "numpy" if backend == "reference" else "numpy, through onnxruntime-extensions"
    if any((function.domain, function.name) == (domain, name) for function in model.functions):
        return "portable body"
    if domain in EXTENSIONS_DOMAINS:
        return "onnxruntime-extensions"
    if domain and not domain.startswith(("ai.onnx", "com.microsoft")):
        return "none known"
    return "numpy" if backend == "reference" and not domain else "onnxruntime"


def _format_model(facts: dict[str, Any]) -> str:
    ports = [[side[:-1], *port] for side in ("inputs", "outputs") for port in facts[side].items()]
    operators = [
        ["::".join(filter(None, (op["domain"], op["name"]))), op["count"], op["kernel"]]
        for op in facts["operators"]
    ]
    summary = f"opset {facts['opset']}, {facts['weights']:,} weights"
    return "\n\n".join(
        [
            table(["", "name", "type"], ports),
            table(["operator", "nodes", f"kernel on {facts['backend']}"], operators),
            printable(summary),
        ]
    )
