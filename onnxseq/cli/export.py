"""Write a model, after checking it.

The source is a text model's Hugging Face name or folder, which gives one file with its pooling and
its tokenizer; or a file that Torch7 or BigDL saved, with an example of its input; or
`package.module:factory`, a function of yours that returns `(layer, example inputs)` or, for a
PyTorch module, `(module, args, kwargs)`; or an .onnx file, which is useful with --inline.
"""

from __future__ import annotations

import argparse
import importlib
import operator
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnxseq.api.export import export
from onnxseq.cli import common, examples
from onnxseq.errors import Error, printable
from onnxseq.files import refuse_to_overwrite
from onnxseq.text.model import TextModel
from onnxseq.text.sources import is_name_or_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        help="a text model, a Torch7 or BigDL file, package.module:factory, or an .onnx file",
    )
    parser.add_argument("-o", "--output", required=True, help="the .onnx file to write")
    example = parser.add_mutually_exclusive_group()
    example.add_argument(
        "--input", help="an .npz file with an example: the array `input`, or `input.0` and on"
    )
    example.add_argument(
        "--shape",
        action="append",
        help="an example's shape, such as 2x5 or int64:2x5, or {7x3,4x3} for a table or a batch "
        "of sequences; several make a table",
    )
    parser.add_argument("--weights", help="BigDL's separate weight file")
    parser.add_argument(
        "--inline", action="store_true", help="standard operators only, as OpenVINO needs"
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantise the recurrences, or else the products"
    )
    common.add_text_options(parser)


def main(options: argparse.Namespace) -> int:
    refuse_to_overwrite(options.output, options.source, options.input, options.weights)
    with common.printing_warnings(options) as caught:
        (_export_text_model if is_name_or_folder(options.source) else _export)(options)
    messages = [str(warning.message) for warning in caught]
    facts = {"output": options.output} | ({"warnings": messages} if messages else {})
    common.show(options, facts, f"checked and wrote {printable(options.output)}")
    return 0


def _export_text_model(options: argparse.Namespace) -> None:
    if options.input or options.shape or options.weights:
        raise Error(
            f"cannot read {options.source}: --input, --shape and --weights are for a Torch7 or "
            "BigDL file, and this is none"
        )
    model = TextModel(
        options.source, int8=options.int8, revision=options.revision, max_tokens=options.max_tokens
    )
    if not options.inline:
        return model.save(options.output)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.save(saved := Path(folder, "model.onnx"))
        export(saved, None, options.output, inline=True)
    return None


def _export(options: argparse.Namespace) -> None:
    if options.revision or options.max_tokens:
        raise Error("--revision and --max-tokens are for a text model's name or folder")
    source, args, kwargs = options.source, None, None
    if re.fullmatch(r"[\w.]+:[\w.]+", source) and not Path(source).exists():
        if options.input or options.shape:
            raise Error("a factory gives its own example inputs, so leave out --input and --shape")
        source, args, kwargs = _call_factory(source)
    elif options.input is not None:
        args = (examples.from_npz(options.input),)
    elif options.shape:
        args = (examples.from_shapes(options.shape),)
    flags = {"weights": options.weights, "inline": options.inline, "int8": options.int8}
    export(source, args, options.output, kwargs=kwargs, **flags)


def _call_factory(spec: str) -> tuple[Any, Any, Any]:
    module, name = spec.split(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        made = operator.attrgetter(name)(importlib.import_module(module))()
    except Error:
        raise
    except Exception as error:
        raise Error(f"{spec} failed: {type(error).__name__}: {error}") from error
    if not (isinstance(made, tuple) and len(made) in (2, 3)):
        raise Error(
            f"expected {spec} to return (layer, example inputs) or (module, args, kwargs), "
            f"got {type(made).__name__}"
        )
    return made[0], made[1], made[2] if len(made) == 3 else None
