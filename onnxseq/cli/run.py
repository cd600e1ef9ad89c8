"""Score a data set: Parquet, JSON Lines, CSV or text, in files or folders.

Each row is one sequence, with a column per input. The output has the same rows in the same order,
with a column added per output. A job that was killed goes on where it was when it is run again.
A text model needs no flags: its rows get their embedding, score, label or entities.
An .npz file is one batch instead, with an array per input: `x` and `x_lengths` for a ragged `x`.
"""

from __future__ import annotations

import argparse
import glob
import os
import sys
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from onnxseq.batching.batcher import BATCH_STEPS
from onnxseq.batching.outputs import POOLS
from onnxseq.cli import common
from onnxseq.datasets.job import run_job
from onnxseq.datasets.options import Means, Settings
from onnxseq.datasets.ray_cluster import LOCAL
from onnxseq.datasets.scoring import BadRowError
from onnxseq.datasets.summary import Summary
from onnxseq.errors import Error, printable
from onnxseq.files import ON_WINDOWS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an .onnx file, or a text model's Hugging Face name or folder")
    add(
        "inputs",
        nargs="+",
        help="files, folders, addresses such as s3://..., or - for standard input",
    )
    add(
        "-o",
        "--output",
        help="a .parquet, .jsonl, .jsonl.gz or .npz file, or a folder/; default: print lines",
    )
    add(
        "--column",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=COLUMN",
        help="the column of an input or output, if not its own name; NAME= leaves an output out",
    )
    add("--encoding", metavar="NAME", help="of text files, such as cp1252; default: UTF-8")
    add("--skip-bad-rows", action="store_true", help="list them, give them nulls, and go on")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json, for plain text or a column `text`")
    common.add_text_options(parser)
    add("--int8", action="store_true", help="quantise a text model")
    add("--prompt", metavar="TEXT", help="to embed before each text; default: the model's own")
    add("--prompt-name", metavar="NAME", help="one of the model's own prompts")
    add("--dimensions", type=common.positive, metavar="N", help="of each embedding to keep")
    add("--pool", choices=POOLS, help="one result for each row, in place of one for each step")
    add("--normalize", action="store_true", help="scale each output vector to length 1")
    add(
        "--batch-steps",
        type=common.positive,
        default=BATCH_STEPS,
        metavar="N",
        help=f"steps in a batch; default: {BATCH_STEPS}",
    )
    common.add_backend(parser, "auto", "default: auto")
    common.add_threads(parser)
    add(
        "--ray",
        nargs="?",
        const=LOCAL,
        metavar="ADDRESS",
        help="run on Ray: a new one on this machine, or the cluster at HOST:PORT or auto",
    )
    add("--workers", type=common.positive, metavar="N", help="on Ray; default: as many as fit")


def main(options: argparse.Namespace) -> int:
    columns = dict(sorted(options.column))
    if len(columns) < len(options.column):
        raise Error("--column: a name appears twice")
    settings = Settings(
        columns,
        options.batch_steps,
        options.tokenizer,
        options.max_tokens,
        options.pool,
        options.normalize,
        options.int8,
        options.revision,
        options.prompt,
        options.prompt_name,
        options.dimensions,
        options.encoding,
    )
    means = Means(
        options.backend, options.threads, options.ray, options.workers, options.skip_bad_rows
    )
    if means.threads and not means.ray:
        os.environ.setdefault("RAYON_NUM_THREADS", str(means.threads))  # The tokenizer's.
    inputs = [path for given in options.inputs for path in _expanded(given)]
    with common.printing_warnings(options), _Progress() as progress:
        try:
            summary = run_job(options.model, inputs, options.output, settings, means, progress)
        except BadRowError as error:
            raise Error(error, "To go on past such rows: --skip-bad-rows") from None
        if summary.blank_lines and not summary.output:
            progress.note(f"left out {summary.blank_lines:,} blank line(s)")
    if summary.output:
        common.show(options, _facts(summary), _in_words(summary, progress.has_named_inputs))
    return 0


def _expanded(path: str) -> list[str]:
    """Windows' shells leave `*` and `?` to the program, and no file there has one in its name."""
    if not ON_WINDOWS or "://" in path or {"*", "?"}.isdisjoint(path):
        return [path]
    return sorted(glob.glob(path.replace("[", "[[]"))) or [path]  # noqa: PTH207


def _facts(summary: Summary) -> dict[str, Any]:
    bad_rows = [
        {"file": bad.file, bad.unit: bad.number, "column": bad.column, "problem": bad.problem}
        for bad in summary.bad_rows
    ]
    return asdict(summary) | {"bad_rows": bad_rows}


def _in_words(summary: Summary, has_named_inputs: bool) -> str:
    wrote = f"wrote {summary.output}: {summary.rows:,} row{'s' * (summary.rows != 1)}"
    wrote += f", {summary.bad_row_count:,} of them skipped" if summary.bad_rows else ""
    wrote += f", without {summary.blank_lines:,} blank line(s)" if summary.blank_lines else ""
    lines = [f"{wrote} ({summary.backend} backend)"]
    lines += [summary.inputs_in_words()] if summary.read and not has_named_inputs else []
    return "\n".join(map(printable, lines))


def _assignment(text: str) -> tuple[str, str]:
    name, equals, column = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=COLUMN, got {text!r}")
    return name, column


class _Progress:
    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self.has_named_inputs = False

    def note(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        print(f"onnxseq run: {printable(text)}", file=sys.stderr)

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")

    def start(self, summary: Summary, total: int | None) -> None:
        # Somebody who is watching can still stop the job. Otherwise it goes with the result.
        self.has_named_inputs = sys.stderr.isatty() or not summary.output
        if self.has_named_inputs:
            self.note(summary.inputs_in_words())
        done = summary.resumed_rows
        self._bar = common.progress(initial=done, total=total, unit=" rows", unit_scale=True)

    def advance(self, rows: int) -> None:
        if self._bar is not None:
            self._bar.update(rows)

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
