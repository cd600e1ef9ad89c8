"""Score a data set: Parquet, JSON Lines or text, in files or folders.

Each row is one sequence, with a column per input. The output has the same rows in the same order,
with a column added per output. A job that was killed goes on where it was when it is run again.
An .npz file is one batch instead, with an array per input: `x` and `x_lengths` for a ragged `x`.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from onnxseq.batching.batcher import BATCH_STEPS
from onnxseq.batching.outputs import POOLS
from onnxseq.cli import common, datafiles
from onnxseq.datasets.job import Executor, protect_inputs, run_job
from onnxseq.datasets.one_batch import run_one_batch
from onnxseq.datasets.scoring import BadRowError
from onnxseq.datasets.wiring import Settings
from onnxseq.errors import Error, printable
from onnxseq.runtime.backends.options import MAX_THREADS
from onnxseq.runtime.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_model(parser)
    add("inputs", nargs="+", help="files or folders, or - for standard input")
    add("-o", "--output", help="a .parquet, .jsonl, .jsonl.gz or .npz file; default: print lines")
    add(
        "--column",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=COLUMN",
        help="the column of an input or output, if not its own name; NAME= leaves an output out",
    )
    add("--skip-bad-rows", action="store_true", help="list them, give them nulls, and go on")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json, for plain text or a column `text`")
    add("--max-tokens", type=common.positive, metavar="N", help="default: as the tokenizer says")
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
        const="local",
        metavar="ADDRESS",
        help="run on Ray: a new one on this machine, or the cluster at HOST:PORT or auto",
    )
    add("--workers", type=common.positive, metavar="N", help="on Ray; default: as many as fit")


def main(options: argparse.Namespace) -> int:
    settings = _settings(options)
    output = None if options.output == "-" else options.output
    where = _where(options)
    batch = next((path for path in options.inputs if datafiles.is_npz(path)), None)
    runner = Runner(options.model, options.backend, options.threads if batch else 1)
    facts: dict[str, Any] = {"output": output, "backend": runner.backend}
    wrote = f"wrote {printable(output)}"
    if batch:
        if options.inputs[1:] or settings != Settings() or options.ray or options.skip_bad_rows:
            raise Error(f"{batch} is one batch: it goes with no other input, and no flag for rows")
        protect_inputs(output, runner, batch)
        run_one_batch(runner, datafiles.read_npz(batch, runner.signature), output)
    else:
        with _Progress() as progress:
            arguments = (output, settings, progress, options.skip_bad_rows, where)
            try:
                summary = run_job(options.model, runner, options.inputs, *arguments)
            except BadRowError as error:
                raise Error(error, "To go on past such rows: --skip-bad-rows") from None
            if not summary.rows:
                progress.note(f"warning: {', '.join(options.inputs)} has no rows")
        bad_rows = [
            {"file": bad.file, bad.unit: bad.number, "column": bad.column, "problem": bad.problem}
            for bad in summary.bad_rows
        ]
        facts |= asdict(summary) | {"bad_rows": bad_rows}
        wrote += f": {summary.rows:,} row{'s' * (summary.rows != 1)}"
        wrote += f", {summary.bad_row_count:,} of them skipped" if bad_rows else ""
    if output:
        common.show(options, facts, f"{wrote} ({runner.backend} backend)")
    return 0


def _where(options: argparse.Namespace) -> Executor | int:
    if (options.threads or 0) > MAX_THREADS:
        raise Error(f"expected threads from 1 to {MAX_THREADS}, got {options.threads}")
    if options.ray:
        from onnxseq.datasets.on_ray import OnRay

        return OnRay(options.ray, options.workers, options.threads)
    if options.threads:
        os.environ.setdefault("RAYON_NUM_THREADS", str(options.threads))  # The tokenizer's.
        return options.threads
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _assignment(text: str) -> tuple[str, str]:
    name, equals, column = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=COLUMN, got {text!r}")
    return name, column


def _settings(options: argparse.Namespace) -> Settings:
    if options.max_tokens and not options.tokenizer:
        raise Error("--max-tokens needs --tokenizer")
    if options.workers and not options.ray:
        raise Error("--workers needs --ray. One process uses --threads")
    columns = dict(sorted(options.column))
    if len(columns) < len(options.column):
        raise Error("--column: a name appears twice")
    steps = min(options.batch_steps, 2**40)  # More changes nothing, and would overflow.
    return Settings(
        columns, steps, options.tokenizer, options.max_tokens, options.pool, options.normalize
    )


class _Progress:
    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None

    def note(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        print(f"onnxseq run: {printable(text)}", file=sys.stderr)

    def start(self, done: int, total: int | None) -> None:
        self._bar = common.progress(initial=done, total=total, unit=" rows", unit_scale=True)

    def advance(self, rows: int) -> None:
        if self._bar is not None:
            self._bar.update(rows)

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
