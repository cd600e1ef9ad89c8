"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from onnxseq.errors import printable
from onnxseq.runtime.runner import BACKENDS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file")


def add_samples(parser: argparse.ArgumentParser, rows: object) -> None:
    described = f"an .npz file, or the first {rows} rows of a data set; default: generated"
    parser.add_argument("inputs", nargs="?", help=described)


def add_backend(parser: argparse.ArgumentParser, default: str | None, help: str) -> None:
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default=default, help=help)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, help="default: one per core")


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="of a Hugging Face name: a branch, a tag or a commit")
    parser.add_argument(
        "--max-tokens", type=positive, metavar="N", help="cut texts there; default: the model's own"
    )


def warn(options: argparse.Namespace, message: object) -> None:
    print(f"onnxseq {options.command}: warning: {printable(message)}", file=sys.stderr)


@contextmanager
def printing_warnings(options: argparse.Namespace) -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        yield caught
    for warning in caught:
        warn(options, warning.message)


def progress(items: Any = None, **options: Any) -> tqdm[Any]:
    """A bar on a terminal's standard error, once the work has taken half a second."""
    return tqdm(items, disable=None, leave=False, delay=0.5, **options)


def show(options: argparse.Namespace, facts: Any, text: str) -> None:
    print(json.dumps(facts, indent=2) if options.json else text)
