"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import json
from typing import Any

from tqdm import tqdm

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


def progress(items: Any = None, **options: Any) -> tqdm[Any]:
    """A bar on a terminal's standard error, once the work has taken half a second."""
    return tqdm(items, disable=None, leave=False, delay=0.5, **options)


def show(options: argparse.Namespace, facts: Any, text: str) -> None:
    print(json.dumps(facts, indent=2) if options.json else text)
