"""`run`: what `onnxseq run` does."""

from __future__ import annotations

import inspect
import logging
import os
import warnings
from collections.abc import Iterable, Mapping

from onnxseq.batching.batcher import BATCH_STEPS
from onnxseq.datasets.job import run_job
from onnxseq.datasets.opening import Model
from onnxseq.datasets.options import Means, Settings
from onnxseq.datasets.ray_cluster import LOCAL
from onnxseq.datasets.summary import Summary
from onnxseq.errors import Error
from onnxseq.files import PathLike


def run(
    model: Model,
    source: PathLike | Iterable[PathLike],
    output: PathLike | None,
    *,
    column: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    tokenizer: PathLike | None = None,
    max_tokens: int | None = None,
    pool: str | None = None,
    normalize: bool = False,
    int8: bool = False,
    revision: str | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    batch_steps: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
    ray: str | bool | None = None,
    workers: int | None = None,
) -> Summary:
    """Scores the rows of files or folders, and writes them with a column for each output.

    `model` is an ONNX file or model, a `TextModel`, or a source of one.
    `output` is a file, a folder if it ends in `/` or exists, or None to print JSON Lines. The
    options are the flags of `onnxseq run`. `column` maps an input or output to its column, or to
    None to leave it out. `ray` is True for a new Ray on this machine, or an address; one that this
    process has already joined is used in place of either. The summary has what `--json` prints.
    """
    is_one = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    inputs = [_text("source", path) for path in ([source] if is_one else source)]  # type: ignore[union-attr]
    if not inputs:
        raise Error("expected at least one source")
    settings = Settings(
        _columns({} if column is None else column),
        BATCH_STEPS if batch_steps is None else batch_steps,
        None if tokenizer is None else _text("tokenizer", tokenizer),
        max_tokens,
        pool,
        bool(normalize),
        bool(int8),
        revision,
        prompt,
        prompt_name,
        dimensions,
        encoding,
    )
    means = Means(backend, threads, LOCAL if ray is True else ray or None, workers, skip_bad_rows)
    target = None if output is None else _text("output", output)
    return run_job(model, inputs, target, settings, means, _Logging())


def _text(what: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected {what} to be a path, got {type(path).__name__}")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise Error(f"expected {what} to be a path, got {text!r}")
    return text


def _columns(given: Mapping[str, str | None]) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(column, str | None) for name, column in given.items()
    ):
        raise Error(f"expected column to be a dict from names to columns, got {given!r}")
    return {name: given[name] or "" for name in sorted(given)}


class _Logging:
    def note(self, text: str) -> None:
        logging.getLogger("onnxseq").info("%s", text)

    def warn(self, text: str) -> None:
        frames = enumerate(inspect.stack(0), 1)
        depth = next(depth for depth, entry in frames if entry.frame.f_code is run.__code__)
        warnings.warn(text, stacklevel=depth + 1)

    def start(self, summary: Summary, total: int | None) -> None:
        self.note(summary.inputs_in_words())

    def advance(self, rows: int) -> None:
        pass
