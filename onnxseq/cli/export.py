"""Write a model, after checking it.

The source is `package.module:factory`, a function of yours that returns `(layer, example inputs)`,
or an .onnx file, which is useful with --inline.
"""

from __future__ import annotations

import argparse
import importlib
import operator
import re
import sys
from pathlib import Path
from typing import Any

from onnxseq.api.export import export
from onnxseq.cli import common
from onnxseq.errors import Error, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="package.module:factory, or an .onnx file")
    parser.add_argument("-o", "--output", required=True, help="the .onnx file to write")
    parser.add_argument(
        "--inline", action="store_true", help="standard operators only, as OpenVINO needs"
    )


def main(options: argparse.Namespace) -> int:
    common.refuse_to_overwrite(options.output, options.source)
    if re.fullmatch(r"[\w.]+:[\w.]+", options.source) and not Path(options.source).exists():
        source, args = _call_factory(options.source)
    else:
        source, args = options.source, None
    export(source, args, options.output, inline=options.inline)
    common.show(
        options, {"output": options.output}, f"checked and wrote {printable(options.output)}"
    )
    return 0


def _call_factory(spec: str) -> tuple[Any, Any]:
    module, name = spec.split(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        made = operator.attrgetter(name)(importlib.import_module(module))()
    except Error:
        raise
    except Exception as error:
        raise Error(f"{spec} failed: {type(error).__name__}: {error}") from error
    if not (isinstance(made, tuple) and len(made) == 2):
        raise Error(f"expected {spec} to return (layer, example inputs), got {type(made).__name__}")
    return made
